// Every link, control and click changes the URL, and the server draws whatever the URL says.
(() => {
  function go(href, { replace = false } = {}) {
    const target = new URL(href, location.href);
    if (target.href === location.href) return;
    const leavesPage = target.pathname !== location.pathname;
    history[replace ? "replaceState" : "pushState"](null, "", target);
    dispatchEvent(new PopStateEvent("popstate"));
    if (leavesPage) {
      scrollTo(0, 0);
      document.getElementById("page").focus({ preventScroll: true });
    }
  }

  function setQuery(changes, options) {
    const target = new URL(location.href);
    for (const [name, value] of Object.entries(changes)) {
      if (value) target.searchParams.set(name, value);
      else target.searchParams.delete(name);
    }
    go(target, options);
  }

  // Plotly and the grid are large. Starting both while the reader looks at the first page makes the next one quick.
  let preloading;
  function preload() {
    const style = { width: 200, height: 200 };
    const figure = { data: [{ x: [0, 1], y: [0, 1] }] };
    const graph = { namespace: "dash_core_components", type: "Graph", props: { figure, style } };
    const grid = { namespace: "dash_ag_grid", type: "AgGrid", props: { rowData: [], style } };
    const isNeeded = [!document.querySelector(".chart"), !document.querySelector(".grid")];
    dash_clientside.set_props("preload", { children: [graph, grid].filter((_, at) => isNeeded[at]) });
  }

  // Dash's own responsive mode would lay out every new chart two more times.
  function fitCharts() {
    for (const chart of document.querySelectorAll(".chart .js-plotly-plot")) {
      const drawn = chart.querySelector(".main-svg")?.getAttribute("width");
      if (drawn && Math.abs(drawn - chart.clientWidth) > 1) Plotly.Plots.resize(chart);
    }
  }
  addEventListener("resize", fitCharts);

  const text = (value) => String(value ?? "");
  const trigger = () => dash_clientside.callback_context.triggered[0];

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href]");
    if (!link || event.button || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
    if (link.origin !== location.origin || link.target || link.hasAttribute("download")) return;
    event.preventDefault();
    if (link.hash) document.querySelector(link.hash).focus();
    else go(link.href);
  });

  window.dash_clientside = window.dash_clientside || {};
  window.dash_clientside.navigation = {
    // A control that shows another value than the server gave it has been changed by the reader.
    control(values, served, ids) {
      const index = values.findIndex((value, at) => text(value) !== text(served[at]));
      if (index < 0) return;
      const { param, resets } = ids[index];
      const value = text(values[index]);
      if (param === "project") return go(`${location.pathname}?${new URLSearchParams({ project: value })}`);
      const cleared = Object.fromEntries(resets.split(" ").map((name) => [name, null]));
      const stillTyping = param === "q" && new URL(location.href).searchParams.has("q");
      setQuery({ ...cleared, ...(param !== "rows" && { page: null }), rows: null, [param]: value }, { replace: stillTyping });
    },

    sort(states) {
      if (!states[0] || !trigger()?.value) return;
      const column = states[0].find((one) => one.sort);
      const order = column ? (column.sort === "desc" ? "-" : "") + column.colId : "";
      const asked = text(new URL(location.href).searchParams.get("sort"));
      const isKnown = states[0].some((one) => one.colId === asked.replace(/^-/, ""));
      if (order !== (isKnown ? asked : "")) setQuery({ sort: order, rows: null });
    },

    point() {
      const href = trigger()?.value?.points?.[0]?.customdata;
      if (typeof href === "string") go(href);
    },

    zoom(_, figures) {
      const range = trigger()?.value;
      const commits = figures.map((figure) => figure.layout.meta?.commits).find(Boolean);
      if (!commits || range?.["xaxis.range[0]"] === undefined) return;
      const at = (x) => commits[Math.min(Math.max(Math.round(x), 0), commits.length - 1)];
      setQuery({ from: at(range["xaxis.range[0]"]), to: at(range["xaxis.range[1]"]) });
    },

    title(title) {
      if (title) document.title = title;
      setTimeout(fitCharts, 100);
      preloading ??= setTimeout(preload, 400);
    },
  };

  // Before the first paint, so that a dark page does not flash white.
  const scheme = localStorage.getItem("mantine-color-scheme-value") ?? "auto";
  const dark = scheme === "auto" ? matchMedia("(prefers-color-scheme: dark)").matches : scheme === "dark";
  document.documentElement.dataset.mantineColorScheme = dark ? "dark" : "light";
})();
