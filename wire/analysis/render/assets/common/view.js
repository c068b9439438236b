// What the charts of a page share: one zoom, one cursor and the isolated lines, all in the address.
const ADDRESS_MS = 60; // browsers limit how often a page may change its address
const view = {
  span: null, // of the x axis, if it is zoomed
  cursor: null,
  lines: new Set(), // the names of the isolated ones
  // Each page supplies these.
  whole: () => [0, 1], // no zoom goes beyond it
  home: () => view.whole(), // what is shown when nothing is zoomed
  least: 0, // the narrowest span
  redraw() {},
  named: () => ({}), // the rest of the address
};
let addressTimer = null;

const shownSpan = () => view.span ?? view.home();

function address() {
  const named = new URLSearchParams(view.named());
  if (view.span) named.set("zoom", view.span.join("_"));
  if (view.cursor !== null && !named.has("frame")) named.set("at", view.cursor);
  for (const line of view.lines) named.append("line", line);
  return `#${named}`;
}

function writeAddress() {
  clearTimeout(addressTimer);
  addressTimer = setTimeout(() => history.replaceState(null, "", address()), ADDRESS_MS);
}

// Or a write that is still due would replace the address that Back has just restored.
window.addEventListener("popstate", () => clearTimeout(addressTimer));

// Takes what is common from the address, and gives all of it.
function readView() {
  const named = new URLSearchParams(location.hash.slice(1));
  const [span, at] = [(named.get("zoom") ?? "").split("_").map(parseFloat), parseFloat(named.get("at"))];
  view.span = span[0] < span[1] ? fitted(span) : null;
  view.cursor = Number.isFinite(at) ? at : null;
  view.lines = new Set(named.getAll("line"));
  return named;
}

// Moved inside the whole. Whole numbers keep the address short, where they are fine enough.
function fitted([from, to]) {
  const [low, high] = view.whole();
  const width = Math.max(to - from, view.least);
  if (!(width < high - low)) return null;
  const start = clamp(from, low, high - width);
  return [start, start + width].map((end) => (view.least >= 1 ? Math.round(end) : end));
}

function changed() {
  view.redraw();
  byId("zoom-out").disabled = !view.span;
  writeAddress();
}

function zoom(span) {
  view.span = span && fitted(span);
  changed();
}

function zoomBy(factor) {
  const [from, to] = shownSpan();
  const pivot = view.cursor !== null && from <= view.cursor && view.cursor <= to ? view.cursor : (from + to) / 2;
  zoom([pivot - (pivot - from) * factor, pivot + (to - pivot) * factor]);
}

function pan(way) {
  if (view.span) zoom(view.span.map((end) => end + (way * (view.span[1] - view.span[0])) / 4));
}

// The zoom keeps its scale, and follows the cursor. Gives whether it had to.
function moveCursor(place) {
  view.cursor = place;
  const leaves = Boolean(view.span) && (place < view.span[0] || place > view.span[1]);
  if (leaves) {
    const half = (view.span[1] - view.span[0]) / 2;
    zoom([place - half, place + half]);
  }
  showCursors();
  writeAddress();
  return leaves;
}

function isolate(name) {
  if (!view.lines.delete(name)) view.lines.add(name);
  changed();
}

// Undoes one thing. Gives whether there was any.
function widenView() {
  if (view.span) view.span = null;
  else if (view.lines.size) view.lines.clear();
  else return false;
  changed();
  return true;
}

// `pageKeys` gives the page's own actions, by key. One that gives false leaves the key alone.
function startView(pageKeys) {
  const common = {
    "+": () => zoomBy(0.5), "=": () => zoomBy(0.5), "-": () => zoomBy(2), 0: () => zoom(null),
    "Shift+ArrowLeft": () => pan(-1), "Shift+ArrowRight": () => pan(1), Escape: widenView,
  };
  let byKey = false;
  document.addEventListener("pointerdown", () => (byKey = false), true);
  // A drop-down that kept the focus would take the arrow keys.
  document.addEventListener("change", ({ target }) => target.matches("select") && !byKey && target.blur());
  document.addEventListener("keydown", (event) => {
    const { key, target, shiftKey } = event;
    const inList = (byKey = target.matches("select"));
    const typing = target.matches("input[type=search]");
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (typing || (inList && key.length > 1)) {
      if (key === "Escape") target.blur();
      return;
    }
    const actions = { ...common, ...pageKeys() };
    const action = (shiftKey && actions[`Shift+${key}`]) || actions[key] || actions[key.toLowerCase()];
    if (action && action(event) !== false) event.preventDefault();
  });
  byId("zoom-in").onclick = () => zoomBy(0.5);
  byId("zoom-out").onclick = () => zoom(null);
  window.addEventListener("resize", () => view.redraw());
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => view.redraw());
}
