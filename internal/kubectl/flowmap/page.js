// @ts-check
"use strict";

// Pointing at a matrix names the two pods of that cell.
for (const figure of document.querySelectorAll("figure")) {
  const cells = figure.querySelector("svg");
  const output = figure.querySelector("output");
  /** @type {string[]} */
  const ranks = JSON.parse(figure.querySelector("script")?.textContent ?? "[]");
  if (!cells || !output) continue;

  cells.addEventListener("pointermove", (event) => {
    const box = cells.getBoundingClientRect();
    /** @param {number} share */
    const rankAt = (share) => ranks[Math.min(Math.max(Math.floor(share * ranks.length), 0), ranks.length - 1)];
    const row = rankAt((event.clientY - box.top) / box.height);
    const column = rankAt((event.clientX - box.left) / box.width);
    output.textContent = `${row} → ${column}`;
  });
}
