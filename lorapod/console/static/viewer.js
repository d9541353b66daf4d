// Opens a picture large. Previous and Next go through the pictures that have the same `data-view`.

const viewer = document.getElementById("viewer")
let pictures = []
let position = 0

function show(newPosition) {
  position = (newPosition + pictures.length) % pictures.length
  const { src, alt } = pictures[position].querySelector("img")
  Object.assign(viewer.querySelector("img"), { src, alt })
  viewer.querySelector("p").textContent = alt
}

document.addEventListener("click", event => {
  const link = event.target.closest("a[data-view]")
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return
  event.preventDefault()
  pictures = [...document.querySelectorAll("a[data-view]")].filter(other => other.dataset.view === link.dataset.view)
  for (const button of viewer.querySelectorAll("[data-move]")) button.hidden = pictures.length === 1
  show(pictures.indexOf(link))
  viewer.showModal()
})

viewer.addEventListener("click", event => {
  if (event.target.dataset.move) show(position + Number(event.target.dataset.move))
  if (event.target === viewer || "close" in event.target.dataset) viewer.close()
})

viewer.addEventListener("keydown", event => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key]
  if (move) show(position + move)
})
