// Lists what makes the text of the cards and the dashboard under an element hard to read.
(element) => {
  const LEAST_COLUMN = 110, LONG_TEXT = 25, LEAST_FONT = 11, LEAST_CONTRAST = 0.3, SLACK = 3;
  const faults = [], boxes = [];
  const lightness = (colour) => {
    const [red, green, blue] = colour.match(/[\d.]+/g).map(Number);
    return (0.3 * red + 0.59 * green + 0.11 * blue) / 255;
  };
  const page = document.body.dataset.jpThemeLight === "false" ? 0 : 1;
  const frame = element.getBoundingClientRect();
  const right = Math.min(frame.right, innerWidth);

  // The part of a box that no ancestor within the card cuts off.
  const shownPart = (box, parent) => {
    let { left, right, top, bottom } = box;
    for (let each = parent; each.closest(".memguard"); each = each.parentElement) {
      if (getComputedStyle(each).overflowX !== "hidden") continue;
      const clip = each.getBoundingClientRect();
      [left, right] = [Math.max(left, clip.left), Math.min(right, clip.right)];
      [top, bottom] = [Math.max(top, clip.top), Math.min(bottom, clip.bottom)];
    }
    return { left, right, top, bottom };
  };

  const walker = document.createTreeWalker(element, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const node = walker.currentNode, parent = node.parentElement, text = node.data.trim();
    if (!text || !parent.closest(".memguard, .jupyter-button")) continue;
    if (!parent.checkVisibility({ visibilityProperty: true })) continue;
    const style = getComputedStyle(parent), column = parent.closest("div");
    if (parseFloat(style.fontSize) < LEAST_FONT) faults.push(`too small: ${text}`);
    if (!parent.closest(".jupyter-button")) {
      if (Math.abs(lightness(style.color) - page) < LEAST_CONTRAST) faults.push(`faint: ${text}`);
      const isSqueezed = column.innerText.length > LONG_TEXT && column.offsetWidth < LEAST_COLUMN;
      if (isSqueezed) faults.push(`squeezed: ${text}`);
    }
    const range = document.createRange();
    range.setStart(node, node.data.indexOf(text));
    range.setEnd(node, node.data.indexOf(text) + text.length);
    for (const whole of range.getClientRects()) {
      const box = shownPart(whole, parent);
      if (box.right - box.left < 1 || box.bottom - box.top < 1) continue;
      if (box.right > right + 1 || box.left < frame.left - 1) faults.push(`out of sight: ${text}`);
      for (const other of boxes.filter((each) => each.node !== node)) {
        const across = Math.min(box.right, other.right) - Math.max(box.left, other.left);
        const down = Math.min(box.bottom, other.bottom) - Math.max(box.top, other.top);
        if (across > SLACK && down > SLACK) faults.push(`overprinted: ${text} on ${other.text}`);
      }
      boxes.push({ ...box, text, node });
    }
  }
  return boxes.length ? faults : ["nothing of memguard's is shown"];
}
