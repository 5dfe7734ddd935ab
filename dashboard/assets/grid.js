// How a grid shows an entry: [value, text, href, tone, interval], as in table.py. Text is never parsed as HTML.
(() => {
  const element = (...args) => React.createElement(...args);

  // From half to double, on a logarithmic scale with 1 in the middle.
  const position = (ratio) => Math.min(Math.max(50 + 50 * Math.log2(Math.max(ratio, 1e-9)), 0), 100);

  function intervalBar(ratio, [low, high], tone) {
    const style = { "--low": `${position(low)}%`, "--high": `${position(high)}%`, "--at": `${position(ratio)}%` };
    return element("span", { className: `interval tone-${tone}`, style, "aria-hidden": true });
  }

  window.dashAgGridComponentFunctions = {
    Entry({ data, colDef }) {
      const [value, text, href, tone, interval] = data?.[colDef.colId] ?? [];
      const shown = text ?? value ?? "";
      if (interval) return element("span", { className: "with-interval" }, intervalBar(value, interval, tone), shown);
      const content = tone ? element("span", { className: `tag tone-${tone}` }, shown) : shown;
      return element(href ? "a" : "span", { href: href ?? undefined, title: shown, tabIndex: -1 }, content);
    },
  };

  window.dashAgGridFunctions = {
    entryValue: ({ data, colDef }) => data?.[colDef.colId]?.[0],
    // Arrow keys move within a grid, and Tab leaves it.
    leavesGrid: ({ event }) => event.key === "Tab",
  };

  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.matches(".ag-cell")) event.target.querySelector("a")?.click();
  });
})();
