// The captions' fields. Each is saved under its item's id. One that is not saved is marked, kept and tried again.

import { autosaver, request } from "./console.js"

const RETRY_MS = 3000
const STORAGE_KEY = "unsaved-captions"
const tiles = document.getElementById("tiles")
// The text that the server does not have yet, by an item's id and a clip's window. It outlasts a reload.
const unsaved = new Map(JSON.parse(sessionStorage.getItem(STORAGE_KEY) ?? "[]"))
const savedAt = new Map()
const savers = new Map()

function keyOf(field) {
  return `${field.closest(".tile").dataset.id} ${field.dataset.window}`
}

function fieldOf(key) {
  const [id, window] = key.split(" ")
  return tiles.querySelector(`[data-id="${id}"] [data-window="${window}"]`)
}

/** Show the server's captions in a tile, unless the user's are newer. They were asked for at the time `askedAt`. */
export function showCaptions(tile, captions, askedAt) {
  for (const field of tile.querySelectorAll("textarea")) {
    const key = keyOf(field)
    const caption = captions[field.dataset.window] ?? ""
    const isNew = field.dataset.saved === undefined
    if (unsaved.has(key)) {
      if (!isNew) continue
      field.value = unsaved.get(key)
      field.dataset.saved = caption
      saveSoon(key)
    } else if (savedAt.get(key)?.time > askedAt) {
      if (isNew) showSaved(field, savedAt.get(key).caption)
    } else {
      showSaved(field, caption)
    }
  }
}

/** The server tidies a caption. That must not move the cursor of someone who is typing. */
function showSaved(field, caption) {
  if (caption === field.dataset.saved && (caption === field.value || field === document.activeElement)) return
  field.value = caption
  field.dataset.saved = caption
}

function saveSoon(key) {
  if (!savers.has(key)) savers.set(key, autosaver(() => save(key)))
  savers.get(key)()
}

async function save(key) {
  const caption = unsaved.get(key)
  if (caption === undefined) return
  const [id, window] = key.split(" ")
  const update = await request(`/data/items/${id}/caption`, { caption, window }, { keepalive: caption.length < 5000 })
  const field = fieldOf(key)
  if (!update.error) {
    savedAt.set(key, { time: performance.now(), caption: update.caption })
    if (unsaved.get(key) === caption) setUnsaved(key, undefined)
  }
  if (!field) return
  if (update.error) setTimeout(saveSoon, RETRY_MS, key)
  else field.dataset.saved = update.caption
  field.ariaInvalid = String(Boolean(update.error))
  const message = update.error ? `Not saved yet. ${update.error}` : ""
  if (field.nextElementSibling.textContent !== message) field.nextElementSibling.textContent = message
}

function setUnsaved(key, caption) {
  if (caption === undefined) unsaved.delete(key)
  else unsaved.set(key, caption)
  sessionStorage.setItem(STORAGE_KEY, JSON.stringify([...unsaved]))
}

tiles.addEventListener("input", ({ target }) => {
  if (!target.matches("textarea")) return
  saveSoon(keyOf(target))
  setUnsaved(keyOf(target), target.value)
})
addEventListener("beforeunload", event => tiles.querySelector('[aria-invalid="true"]') && event.preventDefault())
