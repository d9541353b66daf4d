// What every page does: it sends forms without leaving the page, and applies the server's `Update` (see render.py).
//
//   <form method="post">        is sent by script. `data-confirm` on it or on its button asks a question first.
//                               Its answer is also given to listeners for the event "answered".
//   <div data-load="/address">  asks for an update when it appears, and with `data-every="2"` every two seconds.
//   <button data-copy="id">     copies the text of the element with that id.

const TOAST_MS = 6000
const shownHtml = new WeakMap()
const unsavedEdits = new Set()
let postsAnswered = 0

// The id is in sessionStorage only between two pages. A duplicated tab copies that storage, and so gets its own id.
export const tabId = sessionStorage.getItem("tab") ?? crypto.getRandomValues(new Uint32Array(3)).join("-")
sessionStorage.removeItem("tab")
addEventListener("pagehide", () => sessionStorage.setItem("tab", tabId))
// A page that the Back button takes from the browser's cache would be out of date.
addEventListener("pageshow", event => event.persisted && location.reload())

/** Ask the server for an update: a POST if there are `fields`, as FormData or an object. A failure has an `error`. */
export async function request(address, fields, options = {}) {
  const body = fields instanceof FormData ? fields : fields && new URLSearchParams(fields)
  const offline = document.getElementById("offline")
  let update
  try {
    const headers = { "X-Lorapod-Tab": tabId }
    const response = await fetch(address, { method: body ? "POST" : "GET", body, headers, ...options })
    update = response.status === 401 ? { error: "Log in again.", reload: true } : await response.json()
    offline.hidden = true
  } catch {
    offline.hidden = false
    update = { error: "The console did not answer.", isOffline: true }
  }
  if (body) postsAnswered += 1
  return update
}

/** Show an update. Its error goes into `place`, or else into a toast. */
export function apply(update, place) {
  for (const [id, html] of Object.entries(update.fragments ?? {})) {
    const element = document.getElementById(id)
    if (element && shownHtml.get(element) !== html) setHtml(element, html)
  }
  place?.querySelector(":scope > .request-error")?.remove()
  if (update.error && place?.isConnected) place.append(paragraph(update.error, "box failed request-error", "alert"))
  else if (update.error) toast(update.error, "failed")
  if (update.notice) toast(update.notice)
  if (update.redirect && update.undo) sessionStorage.setItem("last-change", JSON.stringify(update)) // for data.js
  if (update.redirect) location.assign(update.redirect)
  if (update.reload) location.reload()
}

export function toast(text, kind = "") {
  const element = paragraph(text, `toast ${kind}`, kind === "failed" ? "alert" : "status")
  document.getElementById("toasts").append(element)
  setTimeout(() => element.remove(), TOAST_MS)
  return element
}

/**
 * Return a function that saves an edit shortly after its last call. `save` is async, and never runs twice at once.
 * Links and forms wait until all edits are saved. Use `keepalive` in `save`, so that it also outlives a reload.
 */
export function autosaver(save, delayMs = 300) {
  let timer = null
  let saving = Promise.resolve()
  const flush = () => {
    if (timer !== null) {
      clearTimeout(timer)
      timer = null
      const thisSave = saving.then(save).catch(reportError)
      saving = thisSave
      thisSave.then(() => saving === thisSave && timer === null && unsavedEdits.delete(flush))
    }
    return saving
  }
  return () => {
    clearTimeout(timer)
    timer = setTimeout(flush, delayMs)
    unsavedEdits.add(flush)
  }
}

export function saveEdits() {
  return Promise.all([...unsavedEdits].map(flush => flush()))
}

/** Ask for the update of an element that has `data-load`. */
export async function load(element) {
  const postsBefore = postsAnswered
  const update = await request(element.dataset.load)
  const isRepeated = Boolean(element.dataset.every)
  // The answer to a button that was pressed meanwhile is newer than this one.
  if (isRepeated && (update.isOffline || postsAnswered !== postsBefore)) return
  if (update.error) shownHtml.delete(element)
  apply(update, element)
}

function setHtml(element, html) {
  const openDetails = [...element.querySelectorAll("details[id][open]")].map(details => details.id)
  const focusedId = element.contains(document.activeElement) && document.activeElement.id
  element.innerHTML = html
  shownHtml.set(element, html)
  for (const id of openDetails) document.getElementById(id)?.setAttribute("open", "")
  if (focusedId) document.getElementById(focusedId)?.focus({ preventScroll: true })
  startLoading(element)
  element.dispatchEvent(new Event("updated", { bubbles: true }))
}

function startLoading(parent) {
  parent.querySelectorAll("[data-load]").forEach(async element => {
    await load(element)
    while (element.dataset.every && element.isConnected) {
      await new Promise(resolve => setTimeout(resolve, 1000 * element.dataset.every))
      if (!document.hidden && element.isConnected) await load(element)
    }
  })
}

function paragraph(text, className, role) {
  return Object.assign(document.createElement("p"), { textContent: text, className, role })
}

document.addEventListener("submit", async event => {
  const form = event.target
  if (event.defaultPrevented || form.getAttribute("method") !== "post") return
  event.preventDefault()
  const button = event.submitter
  const question = button?.dataset.confirm ?? form.dataset.confirm
  if (form.ariaBusy === "true" || (question && !confirm(question))) return

  const fields = new FormData(form, button)
  form.ariaBusy = "true"
  await saveEdits()
  const update = await request(button?.getAttribute("formaction") ?? form.getAttribute("action"), fields)
  if (!update.redirect) form.ariaBusy = null
  const listener = form.isConnected ? form : document
  listener.dispatchEvent(new CustomEvent("answered", { detail: update, bubbles: true }))
  apply(update, form)
})

document.addEventListener("click", async event => {
  const copyButton = event.target.closest("[data-copy]")
  if (copyButton) {
    getSelection().selectAllChildren(document.getElementById(copyButton.dataset.copy))
    // Unlike navigator.clipboard, this also works over plain HTTP.
    if (document.execCommand("copy")) toast("Copied.")
  }
  const link = event.target.closest("a[href]:not([target], [download])")
  if (link && unsavedEdits.size && !(event.ctrlKey || event.metaKey || event.shiftKey)) {
    event.preventDefault()
    await saveEdits()
    location.assign(link.href)
  }
})

document.addEventListener("visibilitychange", () => document.hidden && saveEdits())
addEventListener("beforeunload", () => void saveEdits())
startLoading(document)
