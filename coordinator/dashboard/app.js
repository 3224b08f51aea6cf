// The frame around the pages: routes, refreshing, the token, and what became of an order.

import { get, hasToken, post, setToken } from "./api.js";
import { clock, empty, h, render } from "./dom.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";
import { modelsPage } from "./models.js";
import { queuesPage } from "./queues.js";
import { workersPage } from "./workers.js";

/**
 * @typedef {import("./api.js").ApiError} ApiError
 *
 * @typedef {object} Page
 * @property {string} title
 * @property {() => Promise<void>} load Fetches what it shows. Two calls never overlap.
 * @property {(status: import("./api.js").Status) => import("./dom.js").Child} draw Only after a `load` has succeeded.
 *
 * @typedef {object} Context What a page may use.
 * @property {(name: string) => string} filter A value from the address.
 * @property {(filters: Record<string, string>) => void} setFilters Keeps them in the address.
 * @property {() => void} redraw
 * @property {() => void} refresh Loads at once.
 * @property {(order: Order) => import("./dom.js").Tag} button
 * @property {AbortSignal} signal Aborts when the page is left.
 *
 * @typedef {object} Order
 * @property {string} label
 * @property {string} subject The job or worker.
 * @property {string} path
 * @property {string} [hint]
 * @property {(reply: any) => void} [done]
 */

const REFRESH_MS = 2_000;
/** @type {Record<string, (context: Context) => Page>} */
const PAGES = { queues: queuesPage, workers: workersPage, jobs: jobsPage, models: modelsPage };

const root = /** @type {HTMLElement} */ (document.getElementById("app"));
/** The paths of orders that have no reply yet. @type {Set<string>} */
const pending = new Set();
/** @type {import("./api.js").Status | undefined} */
let status;
/** Why the status could not be read. @type {ApiError | undefined} */
let outage;
let heardAt = 0;
let refusal = "";
let isDrawDue = false;
let visit = open();

/** Starts the page that the address names. */
function open() {
  const [, path, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash) ?? [];
  const [name, id] = path.split("/");
  const section = Object.hasOwn(PAGES, name) ? name : "queues";
  const filters = new URLSearchParams(query);
  const leaving = new AbortController();
  /** @type {Context} */
  const context = {
    filter: (name) => filters.get(name) ?? "",
    setFilters(changes) {
      for (const [name, value] of Object.entries(changes)) value ? filters.set(name, value) : filters.delete(name);
      history.replaceState(null, "", `#/${path}${filters.size ? `?${filters}` : ""}`);
      redraw();
    },
    redraw,
    refresh,
    button,
    signal: leaving.signal,
  };
  const page = section === "jobs" && id ? jobPage(context, decoded(id)) : PAGES[section](context);
  document.title = `${page.title} · ortyard`;
  const problem = /** @type {ApiError | undefined} */ (undefined);
  return { section, path, page, leaving, problem, isLoaded: false, isLoading: false, isDue: false, timer: 0 };
}

/** @param {string} text */
function decoded(text) {
  try {
    return decodeURIComponent(text);
  } catch {
    return text;
  }
}

async function refresh() {
  const current = visit;
  clearTimeout(current.timer);
  current.isDue = current.isLoading;
  if (current.isLoading) return;
  current.isLoading = true;
  const [farm, page] = await Promise.allSettled([get("status"), current.page.load()]);
  current.isLoading = false;
  if (current !== visit) return;
  outage = farm.status === "rejected" ? farm.reason : undefined;
  if (farm.status === "fulfilled") [status, heardAt] = [farm.value, Date.now()];
  current.problem = page.status === "rejected" ? page.reason : undefined;
  current.isLoaded ||= !current.problem;
  redraw();
  if (current.isDue) refresh();
  else if (outage?.status !== 401 && !document.hidden) current.timer = setTimeout(refresh, REFRESH_MS);
}

/** @param {Order} order */
function button({ label, subject, path, hint, done }) {
  async function onclick() {
    if (pending.has(path)) return;
    const from = visit;
    pending.add(path);
    refusal = "";
    redraw();
    try {
      const reply = await post(path);
      if (from === visit) done?.(reply);
    } catch (error) {
      refusal = `${label} failed for ${subject}: ${/** @type {Error} */ (error).message}`;
    }
    pending.delete(path);
    redraw();
    refresh();
  }
  // `disabled` would take the focus away.
  const state = { "aria-disabled": String(pending.has(path)), "aria-label": `${label} ${subject}` };
  return h("button", { onclick, title: hint, ...state }, label);
}

function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  // Before the next key press, whose handler has to see what this one did.
  queueMicrotask(() => {
    isDrawDue = false;
    render(root, [bar(), h("main", { tabindex: -1 }, content()), toast()]);
  });
}

function bar() {
  const links = Object.keys(PAGES).map((name) =>
    h(
      "a",
      { href: `#/${name}`, "aria-current": name === visit.section && "page" },
      name[0].toUpperCase() + name.slice(1),
    ),
  );
  const link = outage ? (outage.status === 401 ? "locked" : "offline") : status ? "live" : "connecting";
  return h(
    "header.bar",
    {},
    h(
      "a.brand",
      { href: "#/queues", "aria-label": "ortyard" },
      h("img", { src: "icon.svg", alt: "", width: 24, height: 24 }),
      h("span", {}, "ortyard"),
    ),
    h("nav", { "aria-label": "Pages" }, links),
    h("span.versions", {}, status && `${status.version} · NATS ${status.nats_version}`),
    h("span.badge", { "data-state": link, role: "status" }, link),
  );
}

function content() {
  if (outage?.status === 401) return tokenForm(outage.message);
  const { page, path, problem, isLoaded } = visit;
  if (!outage && problem?.status === 404) {
    return h("div.panel", {}, empty("Not found", problem.message, " ", h("a", { href: "#/jobs" }, "List the jobs")));
  }
  const age = heardAt ? ` This page is as it was at ${clock(heardAt * 1000)}.` : "";
  const warning = outage
    ? [
        h(
          "strong",
          {},
          outage.status === 403 ? "The coordinator refuses this page. " : "The coordinator is unreachable. ",
        ),
        outage.status ? `${outage.message}.` : "",
        age,
        " Retrying…",
      ]
    : problem && [h("strong", {}, "This page could not be loaded: "), problem.message];
  return [
    warning && h("p.notice.outage", { role: "alert" }, warning),
    isLoaded && status
      ? h("div.page", { key: `/${path}`, class: outage && "stale" }, page.draw(status))
      : !warning && h("p.loading", {}, "Loading…"),
  ];
}

/** @param {string} message */
function tokenForm(message) {
  if (/no (bearer )?token is set/i.test(message)) return h("div.panel", {}, empty("The dashboard is closed", message));
  /** @param {any} event */
  function onsubmit(event) {
    event.preventDefault();
    setToken(event.target.elements.token.value.trim());
    refresh();
  }
  // A header cannot hold other characters.
  const input = {
    name: "token",
    type: "password",
    autocomplete: "off",
    required: true,
    autofocus: true,
    pattern: "[ -~]+",
  };
  return h(
    "form.panel.token",
    { onsubmit },
    h("h1", {}, "This coordinator needs a token"),
    h("p.faint", {}, "It is kept in this tab until you close it."),
    h("label.field", {}, "Bearer token", h("input", input)),
    hasToken() && h("p.notice", { role: "alert" }, h("strong", {}, "Refused: "), message),
    h("button.primary", {}, "Connect"),
  );
}

function toast() {
  const onclick = () => {
    refusal = "";
    redraw();
  };
  return refusal && h("div.notice.toast", { role: "alert" }, h("p", {}, refusal), h("button", { onclick }, "Dismiss"));
}

addEventListener("hashchange", () => {
  visit.leaving.abort();
  clearTimeout(visit.timer);
  visit = open();
  root.querySelector("main")?.focus({ preventScroll: true });
  redraw();
  refresh();
});
addEventListener("resize", redraw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
redraw();
refresh();
