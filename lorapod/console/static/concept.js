// Saves each field of the open concept by itself, so that a bad value or another tab's edit costs no other field.

import { autosaver, request } from "./console.js"

const form = document.getElementById("concept")
const unsaved = new Set() // A refused field stays in it, as the edit of another may make it valid.

async function save(input) {
  const value = input.type === "checkbox" ? input.checked : input.value
  unsaved.delete(input)
  const update = await request(form.dataset.address, { field: input.name, value }, { keepalive: true })
  if (update.error) unsaved.add(input)
  input.ariaInvalid = String(Boolean(update.error))
  input.closest("label").nextElementSibling.textContent = update.error ? `Not saved. ${update.error}` : ""
}

const saveSoon = autosaver(async () => {
  for (const input of [...unsaved].sort((one, other) => isMarked(one) - isMarked(other))) await save(input)
  document.dispatchEvent(new CustomEvent("answered", { detail: {} }))
})

function isMarked(input) {
  return input.ariaInvalid === "true"
}

function noteEdit(input) {
  unsaved.add(input)
  saveSoon()
}

form?.addEventListener("input", ({ target }) => noteEdit(target))
// The user may have typed before this script arrived.
for (const input of form?.querySelectorAll("input") ?? []) {
  if (input.type === "checkbox" ? input.checked !== input.defaultChecked : input.value !== input.defaultValue) noteEdit(input)
}
