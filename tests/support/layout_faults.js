// Lists what makes a page of the console hard to read or to tap.
() => {
  const MIN_TARGET = 44
  const MIN_CONTRAST = 4.5 // WCAG's level AA
  const faults = []
  const report = (element, fault) => faults.push(`${fault}: ${element.outerHTML.slice(0, 120)}`)
  const visible = selector => [...document.querySelectorAll(selector)].filter(element => element.checkVisibility())

  const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true })
  const luminance = colours => {
    for (const colour of ["white", ...colours]) {
      canvas.fillStyle = colour
      canvas.fillRect(0, 0, 1, 1)
    }
    const [red, green, blue] = [...canvas.getImageData(0, 0, 1, 1).data].map(value => (value / 255) ** 2.2)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05
  }
  const backgrounds = element =>
    element ? [...backgrounds(element.parentElement), getComputedStyle(element).backgroundColor] : []
  const checkContrast = (element, pseudo) => {
    const behind = backgrounds(element)
    const ratio = luminance([...behind, getComputedStyle(element, pseudo).color]) / luminance(behind)
    if (Math.max(ratio, 1 / ratio) < MIN_CONTRAST) report(element, "too little contrast")
  }

  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page is wider than the window")
  for (const element of visible("body *:not(svg *, option, textarea)")) {
    if (![...element.childNodes].some(node => node.nodeType === Node.TEXT_NODE && node.data.trim())) continue
    checkContrast(element)
    const isClipped = getComputedStyle(element).overflowX === "hidden" && element.scrollWidth > element.clientWidth + 1
    if (isClipped) report(element, "text is cut off")
  }
  for (const element of visible("[placeholder]")) checkContrast(element, "::placeholder")
  for (const element of visible("button, .button, nav a, summary, select, textarea, input")) {
    const { width, height } = (element.closest("label") ?? element).getBoundingClientRect()
    if (Math.round(Math.min(width, height)) < MIN_TARGET) report(element, "too small to tap")
  }
  return faults
}
