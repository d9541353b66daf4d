// Saves each setting as it is typed, and shows the server's `SettingsUpdate` (see pages/settings.py).

import { apply, autosaver, request, saveEdits } from "./console.js"

const RETRY_MS = 2000
const settings = document.getElementById("settings")
let edits = [] // the [name, value] pairs that have not been sent, oldest first

const saveSoon = autosaver(async () => {
  const sent = edits
  edits = []
  if (!sent.length) return
  const update = await request("/settings/fields", sent, { keepalive: JSON.stringify(sent).length < 5000 })
  if (update.isOffline) {
    edits = [...sent, ...edits]
    setTimeout(saveSoon, RETRY_MS)
    return
  }
  show(update)
})

function show(update, place) {
  apply(update, place)
  if (update.error) return
  const newerEdits = Object.fromEntries(edits)
  for (const [name, value] of Object.entries({ ...update.values, ...newerEdits })) {
    for (const input of settings.querySelectorAll(`[name="${name}"]`)) {
      if (input.type === "radio") input.checked = input.value === value
      else if (!(name in newerEdits)) input.value = value
    }
  }
  for (const field of settings.querySelectorAll("[data-field]")) {
    const name = field.dataset.field
    const input = field.querySelector("[name]")
    const problem = field.querySelector(".field-error")
    const message = update.problems[name] ?? ""
    field.hidden = update.unused.includes(name)
    input.ariaInvalid = String(Boolean(message))
    if (problem.textContent !== message) problem.textContent = message
    if (name in update.placeholders) input.placeholder = update.placeholders[name]
  }
  showRequest()
}

async function showRequest() {
  if (document.getElementById("copy").open) apply(await request("/settings/request"))
}

async function uploadLoras(input) {
  const place = document.getElementById("lora-upload")
  const waiting = place.querySelector(".waiting")
  const fields = new FormData()
  for (const file of input.files) fields.append("files", file)
  input.value = ""
  waiting.hidden = false
  await saveEdits()
  show(await request("/settings/lora", fields), place)
  waiting.hidden = true
}

settings.addEventListener("input", ({ target }) => {
  if (!target.name) return
  if (edits.at(-1)?.[0] === target.name) edits.pop()
  edits.push([target.name, target.type === "checkbox" ? target.checked : target.value])
  saveSoon()
  if (target.type === "radio") saveEdits()
})
settings.addEventListener("change", ({ target }) => target.files?.length && uploadLoras(target))
settings.addEventListener("toggle", ({ target }) => target.id === "copy" && saveEdits().then(showRequest), true)
settings.addEventListener("updated", ({ target }) => {
  if (target !== settings) return
  for (const details of settings.querySelectorAll('details:has([aria-invalid="true"])')) details.open = true
})
