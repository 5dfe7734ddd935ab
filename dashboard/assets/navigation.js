// Every link, control and click changes the URL, and the server draws whatever the URL says.
(() => {
  const root = document.documentElement;
  const here = () => location.pathname + location.search;
  const asked = (name) => new URL(location.href).searchParams.get(name) ?? "";

  function draw() {
    root.classList.add("is-outdated");
    dash_clientside.set_props("url", { data: here() });
    dash_clientside.set_props("stamp", { data: Date.now() });
  }
  addEventListener("popstate", () => (stopTyping(), draw()));

  function go(href, { replace = false } = {}) {
    const target = new URL(href, location.href);
    if (target.href === location.href) return;
    const leavesPage = target.pathname !== location.pathname;
    history[replace ? "replaceState" : "pushState"](null, "", target);
    draw();
    if (leavesPage) {
      scrollTo(0, 0);
      document.getElementById("page").focus({ preventScroll: true });
    }
  }

  function withQuery(changes) {
    const target = new URL(location.href);
    for (const [name, value] of Object.entries(changes)) {
      if (value) target.searchParams.set(name, value);
      else target.searchParams.delete(name);
    }
    return target;
  }

  // What the page chose by itself goes into the URL, with no step in the history and no new drawing.
  function Pin({ query }) {
    React.useLayoutEffect(() => history.replaceState(null, "", withQuery(query)), [query]);
    return null;
  }

  // One field outlives every drawing, and takes its text from the URL, so a late answer cannot undo what was typed.
  const field = Object.assign(document.createElement("input"), { type: "search", maxLength: 200 });
  let typing = null;
  let hadFocus = false;
  const stopTyping = () => (typing = void clearTimeout(typing));
  function search() {
    stopTyping();
    go(withQuery({ q: field.value, page: null, rows: null }), { replace: Boolean(asked("q")) });
  }
  field.addEventListener("input", () => (stopTyping(), (typing = setTimeout(search, 300))));
  field.addEventListener("keydown", (event) => event.key === "Enter" && search());

  function Search({ label }) {
    const box = React.useRef();
    React.useLayoutEffect(() => {
      Object.assign(field, { placeholder: label, ariaLabel: label });
      if (!typing && field.value !== asked("q")) field.value = asked("q");
      if (field.parentNode !== box.current) box.current.append(field);
      if (hadFocus && document.activeElement === document.body) field.focus({ preventScroll: true });
      return () => (hadFocus = document.activeElement === field);
    });
    return React.createElement("div", { ref: box, className: "find" });
  }
  window.longwatch = { ...window.longwatch, Pin, Search };

  // Typing into a select replaces its text. A commit is also found by its full hash.
  const selectText = ({ target }) => target.matches(".select input:not([readonly])") && target.select();
  document.addEventListener("focusin", selectText);
  document.addEventListener("click", selectText);
  window.dashMantineFunctions = {
    commitsMatching({ options, search, limit }) {
      const typed = search.trim().toLowerCase();
      const isHash = ({ value }) => value.startsWith(typed) || (/^[0-9a-f]+$/.test(typed) && typed.startsWith(value));
      const others = options.filter((one) => !isHash(one) && one.label.toLowerCase().includes(typed));
      return [...options.filter(isHash), ...others].slice(0, limit);
    },
  };

  // Plotly is large. Starting it while the reader looks at the first page makes the next one quick.
  let preloading;
  function preload() {
    const props = { figure: { data: [{ x: [0, 1], y: [0, 1] }] }, style: { width: 200, height: 200 } };
    const graph = { namespace: "dash_core_components", type: "Graph", props };
    if (!document.querySelector(".chart")) dash_clientside.set_props("preload", { children: graph });
  }

  // Dash's own responsive mode would lay out every new chart two more times.
  function fitCharts() {
    for (const chart of document.querySelectorAll(".chart .js-plotly-plot")) {
      const drawn = chart.querySelector(".main-svg")?.getAttribute("width");
      if (drawn && Math.abs(drawn - chart.clientWidth) > 1) Plotly.Plots.resize(chart);
    }
  }
  addEventListener("resize", fitCharts);

  let retry;
  const text = (value) => String(value ?? "");
  const trigger = () => dash_clientside.callback_context.triggered[0];

  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href]");
    if (!link || event.button || event.metaKey || event.ctrlKey || event.shiftKey || event.altKey) return;
    if (link.origin !== location.origin || link.target || link.hasAttribute("download")) return;
    event.preventDefault();
    if (link.hash) document.querySelector(link.hash).focus();
    else stopTyping(), go(link.href);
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
      if (param === "rows") document.querySelector(".grid:not(.card *)").scrollIntoView();
      const cleared = Object.fromEntries(resets.split(" ").map((name) => [name, null]));
      go(withQuery({ ...cleared, ...(param !== "rows" && { page: null }), rows: null, [param]: value }));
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
      go(withQuery({ from: at(range["xaxis.range[0]"]), to: at(range["xaxis.range[1]"]) }));
    },

    start: here,

    // Called after every callback. While the server does not answer, the page says so and keeps asking.
    answered(callback, { error }) {
      if (callback.clientside_function) return;
      root.classList.toggle("is-offline", Boolean(error));
      clearTimeout(retry);
      if (error) retry = setTimeout(() => dash_clientside.set_props("stamp", { data: Date.now() }), 1500);
    },

    drawn(title) {
      root.classList.remove("is-outdated");
      if (title) document.title = title;
      setTimeout(fitCharts, 100);
      preloading ??= setTimeout(preload, 400);
    },
  };

  // Before the first paint, so that a dark page does not flash white.
  const scheme = localStorage.getItem("mantine-color-scheme-value") ?? "auto";
  const dark = scheme === "auto" ? matchMedia("(prefers-color-scheme: dark)").matches : scheme === "dark";
  root.dataset.mantineColorScheme = dark ? "dark" : "light";
})();
