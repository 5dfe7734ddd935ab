// Shows the tables that widgets/tables.py writes, with every text escaped. Tab passes a table; the arrow keys move in it.
(() => {
  const STEPS = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1], PageUp: [-10, 0], PageDown: [10, 0] };
  const within = (index, items) => items[Math.min(Math.max(index, 0), items.length - 1)];

  function focus(grid, row, column) {
    const cell = within(column, within(row, grid.querySelector("table").rows).cells);
    Object.assign(cell.querySelector("a") ?? cell, { tabIndex: -1 }).focus();
  }

  // Sorting draws the table anew, and the reader's place in it must outlast that.
  let sortedColumn = null;
  document.addEventListener("click", (event) => (sortedColumn = event.target.closest(".grid th")?.cellIndex ?? null));

  document.addEventListener("keydown", (event) => {
    const grid = event.target.closest(".grid");
    const cell = event.target.closest("th, td");
    if (!grid || event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Tab") return grid.focus({ preventScroll: true });
    if (!(event.key in STEPS)) return;
    event.preventDefault();
    const [down, right] = STEPS[event.key];
    if (cell) focus(grid, cell.parentElement.rowIndex + down, cell.cellIndex + right);
    else focus(grid, down > 0 ? 1 : 0, 0);
  });

  function Table({ text }) {
    const ref = (node) => {
      const header = node?.querySelectorAll("th a")[sortedColumn];
      if (header && document.activeElement === document.body) header.focus({ preventScroll: true });
    };
    return React.createElement("div", { ref, dangerouslySetInnerHTML: { __html: text } });
  }
  window.longwatch = { ...window.longwatch, Table };
})();
