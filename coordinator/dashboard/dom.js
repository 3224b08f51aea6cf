// Turns values into what the page shows. Elements are updated in place, so a refresh keeps focus, scroll and
// selection, and a string only ever becomes a text node.

/**
 * In `attributes`, `key` identifies an element among its siblings, `on…` is a handler, `style` is an object of
 * CSS properties, and `drawn` is called with the element after each update.
 * @typedef {{tag: string, classes: string[], attributes: Record<string, any>, children: Child[]}} Tag
 * @typedef {Tag | string | number | false | null | undefined | Children} Child
 * @typedef {Array<Child>} Children
 */

const SVG_TAGS = new Set(["svg", "path"]);
const TEXT = "#text";

/** @type {WeakMap<Node, {key: string, attributes: Record<string, any>}>} */
const shown = new WeakMap();

/**
 * @param {string} selector A tag and its classes, as `td.number`.
 * @param {Record<string, any>} attributes @param {Children} children @returns {Tag}
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  return { tag, classes, attributes, children };
}

/** Makes `parent` hold `children`. @param {Element} parent @param {Children} children */
export function render(parent, children) {
  const wanted = keyed(children, "", new Map());
  const kept = new Map();
  for (const node of [...parent.childNodes]) {
    const key = shown.get(node)?.key ?? "";
    if (wanted.has(key)) kept.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, child] of wanted) {
    const node = kept.get(key) ?? create(child);
    // To move an element takes the focus from it, so the others move around that one.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
    update(node, key, child);
  }
}

/**
 * A child without a key is known by its place, which a sibling that is left out keeps too.
 * @param {Children} children @param {string} place @param {Map<string, Tag | string>} found
 */
function keyed(children, place, found) {
  children.forEach((child, index) => {
    if (Array.isArray(child)) keyed(child, `${place}${index}.`, found);
    else if (child && typeof child === "object")
      found.set(`${child.tag} ${place}${child.attributes.key ?? index}`, child);
    else if (child || child === 0) found.set(`${TEXT} ${place}${index}`, String(child));
  });
  return found;
}

/** @param {Tag | string} child */
function create(child) {
  if (typeof child === "string") return document.createTextNode(child);
  if (SVG_TAGS.has(child.tag)) return document.createElementNS("http://www.w3.org/2000/svg", child.tag);
  return document.createElement(child.tag);
}

/** @param {any} node @param {string} key @param {Tag | string} child */
function update(node, key, child) {
  const before = shown.get(node)?.attributes ?? {};
  if (typeof child === "string") {
    if (node.data !== child) node.data = child;
    shown.set(node, { key, attributes: before });
    return;
  }
  const { key: _, drawn, style, value, ...attributes } = child.attributes;
  attributes.class = [...child.classes, attributes.class].filter(Boolean).join(" ") || null;
  for (const name of Object.keys({ ...before, ...attributes })) {
    const now = attributes[name];
    if (now === before[name]) continue;
    if (name.startsWith("on")) node[name] = now ?? null;
    else if (now === null || now === undefined || now === false) node.removeAttribute(name);
    else node.setAttribute(name, now === true ? "" : now);
  }
  for (const [name, setting] of Object.entries(style ?? {})) node.style.setProperty(name, setting);
  shown.set(node, { key, attributes });
  render(node, child.children);
  if (value !== undefined && (child.tag === "option" ? node.getAttribute("value") : node.value) !== value) {
    node.value = value;
  }
  drawn?.(node);
}

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** @param {number} value */
export const number = (value) => (value >= 100 ? WHOLE : ROUGH).format(value < 1 ? +value.toFixed(2) : value);

/** @param {number} count @param {string} noun */
export const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(size, 1)) / 3));
  return `${number(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** @param {number} ms */
export function duration(ms) {
  if (ms < 1000) return `${number(Math.max(ms, 0))} ms`;
  if (ms < 60_000) return `${+(ms / 1000).toFixed(ms < 10_000 ? 1 : 0)} s`;
  const minutes = ms / 60_000;
  if (minutes < 60) return `${+minutes.toFixed(minutes < 10 ? 1 : 0)} min`;
  return minutes < 48 * 60 ? `${+(minutes / 60).toFixed(1)} h` : `${+(minutes / 1440).toFixed(1)} days`;
}

/** @param {number} us Since 1970. */
export const clock = (us) => new Date(us / 1000).toLocaleTimeString([], { hourCycle: "h23" });

/** With the date, unless it is today's. @param {number} us Since 1970. */
export function time(us) {
  const date = new Date(us / 1000);
  const isToday = date.toDateString() === new Date().toDateString();
  const day = isToday ? "" : `${date.toLocaleDateString([], { month: "short", day: "numeric" })}, `;
  return h("time", { datetime: date.toISOString(), title: date.toLocaleString() }, day + clock(us));
}

/** @param {string} digest */
export const shortDigest = (digest) => h("code", { title: digest }, digest.replace("sha256:", "").slice(0, 12));

export const NOTHING = h("span.faint", {}, "–");

/** @param {string} state Of a job or a worker. */
export const badge = (state) => h("span.badge", { "data-state": state }, state);

/** @param {string} page @param {Record<string, string>} filters */
export const address = (page, filters) => `#/${page}?${new URLSearchParams(filters)}`;

/** @param {string} id */
export const jobAddress = (id) => `#/jobs/${encodeURIComponent(id)}`;

/** @param {string} id @param {Child} text */
export const jobLink = (id, text = id) => h("a.mono", { href: jobAddress(id) }, text);

/** @param {string} id */
export const workerLink = (id) => h("a", { href: address("workers", { q: id }) }, id);

/** @param {number} share From 0 to 1. */
export const meter = (share) => h("span.meter", { style: { "--share": Math.min(share || 0, 1) } });

/** @param {string} title @param {Children} advice */
export const empty = (title, ...advice) => h("div.empty", {}, h("strong", {}, title), h("p", {}, advice));

/** @param {string} title @param {Child} aside @param {Children} content */
export const panel = (title, aside, ...content) =>
  h("section.panel", { "aria-label": title }, h("header", {}, h("h2", {}, title), aside), content);

/** @param {string[]} columns One that starts with `>` is aligned right. @param {Children} rows */
export function table(columns, rows) {
  const heads = columns.map((name) => h(name[0] === ">" ? "th.number" : "th", { scope: "col" }, name.replace(">", "")));
  return h("div.scroll", {}, h("table", {}, h("thead", {}, h("tr", {}, heads)), h("tbody", {}, rows)));
}

/** Leaves out the facts that have no value. @param {Record<string, Child>} named */
export function facts(named) {
  const known = Object.entries(named).filter(([, value]) => (Array.isArray(value) ? value.length : value));
  const pairs = known.map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value)));
  return h("dl.facts", {}, pairs);
}

/** @param {string} label @param {string} value @param {string[]} choices @param {(value: string) => void} choose */
export function select(label, value, choices, choose) {
  const options = [...new Set(["", ...choices, value])].map((key) => h("option", { key, value: key }, key || "any"));
  const onchange = (/** @type {any} */ event) => choose(event.target.value);
  return h("label.field", {}, label, h("select", { "aria-label": label, value, onchange }, options));
}
