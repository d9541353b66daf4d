// Two jobs can be compared, so a third tick takes the place of the oldest.

let ticked = []

document.getElementById("jobs").addEventListener("change", ({ target }) => {
  ticked = [...ticked.filter(box => box.checked && box.isConnected), target].filter(box => box.checked)
  if (ticked.length > 2) ticked.shift().checked = false
})
