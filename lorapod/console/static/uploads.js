// Sends chosen and dropped files to the dataset, one to a request (see pages/data_files.py).

import { apply, request, saveEdits, tabId, toast } from "./console.js"

const AT_ONCE = 3 // This leaves some of the browser's connections for captions and thumbnails.
const data = document.getElementById("data")
const uploads = document.getElementById("uploads")

/** Upload [relative path, File] pairs. */
async function upload(entries, role) {
  if (!entries.length) return toast("There are no files in that folder.", "failed")
  const address = `/data/uploads/${crypto.getRandomValues(new Uint32Array(3)).join("-")}`
  const box = Object.assign(document.createElement("div"), { className: "box stack" })
  const text = box.appendChild(Object.assign(document.createElement("p"), { className: "waiting" }))
  const bar = box.appendChild(document.createElement("progress"))
  bar.max = entries.reduce((sum, [, file]) => sum + (file?.size ?? 0), 1)
  uploads.append(box)

  const queue = entries.entries()
  const errors = new Set()
  let sentCount = 0
  const sendTheRest = async () => {
    for (const [number, [, file]] of queue) {
      text.textContent = `Sending file ${sentCount + 1} of ${entries.length}`
      const error = file && (await send(`${address}/${number}`, file, bytes => (bar.value += bytes)))
      if (error) errors.add(error)
      sentCount += 1
    }
  }
  await Promise.all(Array.from({ length: AT_ONCE }, sendTheRest))

  text.textContent = "Checking the files"
  bar.remove()
  await saveEdits()
  const fields = new FormData()
  fields.set("listing", new Blob([JSON.stringify(entries.map(([name]) => name))]))
  fields.set("role", role)
  fields.set("concept", data.dataset.concept)
  const update = await request(address, fields)
  box.remove()
  if (errors.size) update.error ??= [...errors].join(" ")
  const report = document.getElementById("report")
  apply(update, report)
  report.dispatchEvent(new CustomEvent("answered", { detail: update, bubbles: true }))
}

/** Send one file, and resolve to the server's error, if it has one. Unlike fetch, this tells how far it is. */
function send(address, file, onBytes) {
  return new Promise(resolve => {
    const sending = new XMLHttpRequest()
    let sentBytes = 0
    sending.upload.onprogress = ({ loaded }) => {
      onBytes(loaded - sentBytes)
      sentBytes = loaded
    }
    sending.onloadend = () => resolve(sending.response?.error)
    sending.open("POST", address)
    sending.responseType = "json"
    sending.setRequestHeader("X-Lorapod-Tab", tabId)
    sending.send(file)
  })
}

/** List the files in something that was dropped. One that cannot be opened is null, and is reported as missing. */
async function filesIn(entry) {
  const name = entry.fullPath.slice(1)
  if (entry.isFile) return [[name, await new Promise(resolve => entry.file(resolve, () => resolve(null)))]]
  const reader = entry.createReader()
  const files = []
  while (true) {
    const children = await new Promise(resolve => reader.readEntries(resolve, () => resolve(null)))
    if (!children) return [...files, [name, null]]
    if (!children.length) return files
    files.push(...(await Promise.all(children.map(filesIn))).flat())
  }
}

function roleAt(element) {
  return element.closest?.("[data-role]")?.dataset.role ?? "picture"
}

data.addEventListener("change", ({ target }) => {
  if (target.type !== "file" || !target.files.length) return
  upload([...target.files].map(file => [file.webkitRelativePath || file.name, file]), roleAt(target))
  target.value = ""
})

// The whole page takes a drop, as the browser would otherwise leave it to show the file.
document.addEventListener("dragover", event => {
  if (!event.dataTransfer.types.includes("Files")) return
  event.preventDefault()
  data.dataset.dragging = roleAt(event.target)
})
document.addEventListener("dragleave", () => delete data.dataset.dragging)
document.addEventListener("drop", async event => {
  const items = [...event.dataTransfer.items].filter(item => item.kind === "file")
  if (!items.length) return
  event.preventDefault()
  delete data.dataset.dragging
  const lists = items.map(item => {
    const entry = item.webkitGetAsEntry()
    return entry ? filesIn(entry) : [[item.getAsFile().name, item.getAsFile()]]
  })
  upload((await Promise.all(lists)).flat(), roleAt(event.target))
})
// A thumbnail that is dragged a little must not be uploaded as a picture.
document.addEventListener("dragstart", event => event.target.matches?.("img") && event.preventDefault())
addEventListener("beforeunload", event => uploads.children.length && event.preventDefault())
