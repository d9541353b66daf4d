// The Try page marks bad values as they are typed, and shows a quote only while it matches the form.

import { apply, autosaver, request } from "./console.js"

const formCard = document.getElementById("try-form")
const quote = document.getElementById("try-quote")
let wasEditedSinceSent = false

const check = autosaver(async () => {
  const form = formCard.querySelector("form")
  const fields = new FormData(form)
  fields.delete("pictures")
  apply(await request(form.dataset.check, fields))
})

function showFieldsOfPlace() {
  for (const element of formCard.querySelectorAll("[data-where]")) {
    element.hidden = !element.dataset.where.split(" ").includes(document.getElementById("where").value)
  }
}

function removeQuote() {
  apply({ fragments: { "try-quote": "" } })
}

formCard.addEventListener("input", event => {
  wasEditedSinceSent = true
  removeQuote()
  showFieldsOfPlace()
  if (event.target.id === "pictures") apply({ fragments: { "pictures-error": "" } })
  check()
})

formCard.addEventListener("submit", event => {
  if (event.target.ariaBusy === "true") return
  wasEditedSinceSent = false
  removeQuote()
})

formCard.addEventListener("updated", ({ target }) => {
  if (!target.matches(".field-error")) return showFieldsOfPlace()
  const isBad = target.textContent !== ""
  target.parentElement.querySelector("[name]").ariaInvalid = isBad ? "true" : null
  if (isBad) target.closest("details")?.setAttribute("open", "")
})

quote.addEventListener("updated", () => {
  if (!quote.firstElementChild) return
  if (wasEditedSinceSent) removeQuote()
  else quote.scrollIntoView({ block: "nearest" })
})
