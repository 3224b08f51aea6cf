// The list of submitted jobs.

import { ApiError, get, isFinal } from "./api.js";
import { NOTHING, badge, duration, empty, h, jobLink, select, table, time } from "./dom.js";
import { jobButton } from "./job.js";

/** @import {ListedJob} from "./api.js" */

const PAGE_SIZE = 50;
/** A long search gives empty pages on the way. One load follows so many. */
const EMPTY_PAGES = 10;
const FILTERS = ["state", "model", "priority", "pool", "code", "since"];
const COLUMNS = ["Job", "State", "Error", "Model", "Priority", "Pool", ">Admitted", ">Took", ">Actions"];
const STATES = ["queued", "running", "succeeded", "failed", "cancelled"];
// prettier-ignore
const CODES = [
  "after_failed", "cancelled", "deadline_exceeded", "file_error", "invalid_input", "model_failed", "output_exists",
  "parts_failed", "path_denied", "runner_crashed", "timed_out", "too_large", "unavailable", "worker_lost",
];

/** @param {import("./app.js").Context} context @returns {import("./app.js").Page} */
export function jobsPage(context) {
  const { filter, setFilters, refresh } = context;
  /** @type {{jobs: ListedJob[], next: ?string}} */
  let page = { jobs: [], next: null };
  /** @type {import("./api.js").Model[]} */
  let models = [];
  /** The `after` of each page from the second to this one. @type {string[]} */
  let trail = [];
  /** The trail that `page` was loaded for. @type {string[] | undefined} */
  let loadedFor;
  let complaint = "";

  const given = () => FILTERS.filter(filter).map((name) => [name, filter(name).trim()]);

  async function search() {
    const query = new URLSearchParams([...given(), ["limit", String(PAGE_SIZE)]]);
    /** @type {typeof page} */
    let found = { jobs: [], next: trail.at(-1) ?? null };
    for (let tries = 0; tries < EMPTY_PAGES; tries++) {
      if (found.next) query.set("after", found.next);
      found = await get(`jobs?${query}`);
      if (found.jobs.length || !found.next) break;
    }
    return found;
  }

  /** @param {string[]} cursors */
  function turnTo(cursors) {
    trail = cursors;
    // A second click must not use this page's cursor again.
    page.next = null;
    refresh();
  }

  /** @param {string} name @param {string} value */
  function narrow(name, value) {
    setFilters({ [name]: value });
    turnTo([]);
  }

  function heading() {
    /** @param {string} label @param {string[]} choices */
    function choice(label, choices, name = label.toLowerCase()) {
      return select(label, filter(name), choices, (value) => narrow(name, value));
    }
    const oninput = (/** @type {any} */ event) => narrow("pool", event.target.value);
    return h(
      "div.heading",
      {},
      h("h1", {}, "Jobs"),
      choice("State", STATES),
      choice(
        "Model",
        models.map((model) => model.name),
      ),
      choice("Priority", ["high", "normal", "low"]),
      h("label.field", {}, "Pool", h("input", { placeholder: "any", size: 10, value: filter("pool"), oninput })),
      choice("Code", CODES),
      choice("Since", ["1m", "10m", "1h", "6h", "24h"]),
    );
  }

  /** @param {ListedJob} job */
  function row(job) {
    const { id, state, code, model, capability, priority, pool, admitted_us, finished_us } = job;
    const action = state !== "succeeded" && jobButton(context, id, state, (result) => (job.state = result.state));
    return h(
      "tr",
      { key: id },
      h("td.clip.wide", { title: id }, jobLink(id), capability === "group" && [" ", h("span.chip", {}, "group")]),
      h("td", {}, badge(state)),
      h("td", {}, code && code !== "cancelled" ? h("code.bad", {}, code) : NOTHING),
      [model, priority, pool ?? NOTHING].map((text) => h("td", {}, text)),
      h("td.number", {}, time(admitted_us)),
      h("td.number", {}, isFinal(state) && finished_us ? duration((finished_us - admitted_us) / 1000) : NOTHING),
      h("td.actions", {}, action),
    );
  }

  function nothing() {
    if (complaint) return empty("These filters are not valid", complaint);
    if (page.next) return empty("No match so far", "Older jobs have not been searched yet.");
    if (trail.length) return empty("No more jobs");
    if (given().length) return empty("No job matches", h("a", { href: "#/jobs" }, "Clear the filters"));
    const code = (/** @type {string} */ text) => h("code", {}, text);
    return empty(
      "No stored jobs",
      "Jobs from ",
      code("ortyard submit"),
      " are listed here. A ",
      code("run"),
      " is not stored.",
    );
  }

  function pager() {
    /** @param {string} label @param {?string[]} cursors */
    const turn = (label, cursors) =>
      h("button", { "aria-disabled": String(!cursors), onclick: () => cursors && turnTo(cursors) }, label);
    return h(
      "nav.pager",
      { "aria-label": "Pages of jobs" },
      h("span.faint", {}, `Page ${trail.length + 1}`),
      turn("Newer", trail.length ? trail.slice(0, -1) : null),
      turn("Older", page.next ? [...trail, page.next] : null),
    );
  }

  return {
    title: "Jobs",
    async load() {
      const asked = trail;
      try {
        const [found, listed] = await Promise.all([search(), get("models")]);
        if (asked !== trail) return;
        // Rows stay in place under a mouse that is about to click, or it would cancel another job.
        if (asked === loadedFor && matchMedia("(hover: hover)").matches && document.querySelector(".actions :hover")) {
          page.jobs = page.jobs.map((job) => found.jobs.find(({ id }) => id === job.id) ?? job);
        } else {
          [page, models, loadedFor, complaint] = [found, listed.data, asked, ""];
        }
      } catch (error) {
        if (!(error instanceof ApiError && error.status === 400)) throw error;
        [page, complaint] = [{ jobs: [], next: null }, error.message];
      }
    },
    draw: () => [
      heading(),
      h("div.panel.compact", {}, page.jobs.length ? table(COLUMNS, page.jobs.map(row)) : nothing()),
      (trail.length > 0 || page.next) && pager(),
    ],
  };
}
