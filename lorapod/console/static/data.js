// The Data page. After each change it asks for the tiles (see pages/data.py), and patches them by their items' ids.

import { showCaptions } from "./captions.js"
import { apply, autosaver, request, saveEdits } from "./console.js"

const POLL_MS = 700
const data = document.getElementById("data")
const tiles = document.getElementById("tiles")
const undoBar = document.getElementById("undo")
const shownHtml = new WeakMap()
const changes = JSON.parse(sessionStorage.getItem("changes") ?? "[]") // those that can be undone, oldest first
let latestAskedAt = 0
let pollTimer = null
let choices = [] // the [name, value] pairs that have not been sent

async function refresh() {
  clearTimeout(pollTimer)
  const askedAt = performance.now()
  latestAskedAt = askedAt
  const query = new URLSearchParams({ concept: data.dataset.concept, page_number: data.dataset.pageNumber })
  const update = await request(`/data/tiles?${query}`, undefined, { priority: "high" })
  if (askedAt !== latestAskedAt) return
  if (update.is_busy || update.isOffline) pollTimer = setTimeout(refresh, POLL_MS)
  if (update.isOffline) return
  apply(update, data)
  if (update.error) return
  showChoices(update.choices)
  showTiles(update.tiles, askedAt)
  listPictures()
}

function showChoices(values) {
  if (data.dataset.kind !== values.kind) data.dataset.kind = values.kind
  for (const input of choices.length ? [] : data.querySelectorAll("[data-choice]")) {
    input.checked = input.type === "radio" ? input.value === values[input.name] : values[input.name]
  }
}

function showTiles(newTiles, askedAt) {
  data.classList.toggle("has-tiles", newTiles.length > 0)
  const elements = keepOnly(tiles, "id", newTiles.map(tile => tile.id))
  newTiles.forEach(({ id, html, captions }, position) => {
    const element = elements.get(id) ?? document.createElement("article")
    if (!elements.has(id)) element.dataset.id = id
    if (shownHtml.get(element) !== html) patchTile(element, html)
    if (tiles.children[position] !== element) tiles.insertBefore(element, tiles.children[position])
    showCaptions(element, captions, askedAt)
  })
}

/** Replace only the parts that have changed, so that a field keeps its cursor and a clip keeps playing. */
function patchTile(element, html) {
  const wanted = Object.assign(document.createElement("template"), { innerHTML: html }).content.firstElementChild
  element.className = wanted.className
  element.dataset.name = wanted.dataset.name
  const newParts = [...wanted.children]
  const parts = keepOnly(element, "part", newParts.map(part => part.dataset.part))
  newParts.forEach((newPart, position) => {
    const part = parts.get(newPart.dataset.part)
    if (part && shownHtml.get(part) === newPart.outerHTML) return
    shownHtml.set(newPart, newPart.outerHTML)
    if (part) part.replaceWith(newPart)
    else element.insertBefore(newPart, element.children[position])
  })
  shownHtml.set(element, html)
}

/** Remove the children whose data attribute is not among the values, and return the others by theirs. */
function keepOnly(parent, attribute, values) {
  const wanted = new Set(values)
  for (const child of [...parent.children]) if (!wanted.has(child.dataset[attribute])) child.remove()
  return new Map([...parent.children].map(child => [child.dataset[attribute], child]))
}

/** Offer this page's pictures to each file that waits for one. */
function listPictures() {
  for (const select of data.querySelectorAll("#waiting select")) {
    const chosen = select.value
    const options = [...tiles.children].map(({ dataset }) => new Option(dataset.name, dataset.id))
    select.replaceChildren(select.firstElementChild, ...options)
    select.value = options.some(option => option.value === chosen) ? chosen : ""
  }
}

function showUndo() {
  sessionStorage.setItem("changes", JSON.stringify(changes.map(({ changed, undo }) => ({ changed, undo }))))
  undoBar.hidden = !changes.length
  undoBar.firstElementChild.textContent = changes.at(-1)?.changed
}

const saveChoices = autosaver(async () => {
  const sent = [...choices]
  const update = await request("/settings/fields", sent, { keepalive: true })
  choices = choices.slice(sent.length)
  apply({ error: update.error })
  await refresh()
}, 0)

data.addEventListener("change", ({ target }) => {
  if (target.matches("[data-choice]")) {
    choices.push([target.name, target.type === "checkbox" ? target.checked : target.value])
    saveChoices()
  }
  if (target.matches(".tile select")) target.form.requestSubmit()
})

document.addEventListener("answered", ({ detail: update, target }) => {
  if (update.redirect || update.reload) return
  if (update.undo) changes.push(update)
  if (update.undo && target.id === "link-form") target.elements.link.value = ""
  if (update.removed) tiles.querySelector(`[data-id="${update.removed}"]`)?.remove()
  showUndo()
  refresh()
})

document.getElementById("undo-last").addEventListener("click", async () => {
  const change = changes.pop()
  showUndo()
  await saveEdits()
  const update = await request("/data/undo", { token: change.undo })
  if (update.isOffline) changes.push(change)
  else update.fragments = { report: "" }
  document.dispatchEvent(new CustomEvent("answered", { detail: update }))
  apply(update)
})
document.getElementById("undo-close").addEventListener("click", () => {
  changes.length = 0
  showUndo()
})

document.getElementById("write-captions").addEventListener("toggle", async ({ target }) => {
  if (target.open && !target.querySelector("form")) apply(await request("/data/captions/form"))
})

// Another tab may have changed the dataset.
addEventListener("focus", refresh)
const changeOnLastPage = JSON.parse(sessionStorage.getItem("last-change"))
sessionStorage.removeItem("last-change")
if (changeOnLastPage) {
  changes.push(changeOnLastPage)
  apply({ fragments: changeOnLastPage.fragments })
}
showUndo()
refresh()
