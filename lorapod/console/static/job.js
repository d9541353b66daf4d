// The form that resumes a job. It is emptied whenever the job moves on, and its quote follows what is typed.
import { apply, autosaver, request } from "./console.js"

const form = document.getElementById("resume-form")
const quote = document.getElementById("resume-quote")
const fields = [form.elements.steps, form.elements.cap]
const typed = () => new URLSearchParams(fields.map(field => [field.name, field.value])).toString()
let shownEnd = null

// One quote is asked for at a time, so the one that is shown last is also the one that the server has kept.
const askForQuote = autosaver(async () => {
  const asked = typed()
  if (form.hidden) return
  const update = await request(`${form.getAttribute("action")}?${asked}`)
  if (asked !== typed()) return
  if (update.isOffline) return void setTimeout(askForQuote, 2000)
  apply(update, update.error ? form : undefined)
  quote.ariaBusy = null
  for (const field of fields) field.ariaInvalid = String(document.getElementById(`${field.id}-error`).hasChildNodes())
}, 150)

function renewQuote() {
  quote.ariaBusy = "true"
  quote.querySelector("button")?.setAttribute("disabled", "")
  form.querySelector(".request-error")?.remove()
  askForQuote()
}

function followJob() {
  const heading = document.querySelector("#resume-heading [data-end]")
  if (heading?.dataset.end === shownEnd) return
  shownEnd = heading?.dataset.end
  form.reset()
  form.hidden = !heading
  form.elements.steps.placeholder = shownEnd?.startsWith("finished") ? "such as +500" : "unchanged"
  document.getElementById("resume-fields").hidden = heading?.hasAttribute("data-paused")
  if (heading) renewQuote()
}

form.addEventListener("input", renewQuote)
document.getElementById("resume-heading").addEventListener("updated", followJob)
followJob()
