// The live workers, and why one is not pulling.

import { get } from "./api.js";
import {
  NOTHING,
  address,
  badge,
  bytes,
  duration,
  empty,
  facts,
  h,
  meter,
  number,
  panel,
  plural,
  select,
  table,
} from "./dom.js";

/** @import {Advert} from "./api.js" */

const COLUMNS = ["Worker", "State", "Flavour", "Pool", "Slots", ">Jobs/s", "Models", "Notes", ">Actions"];
const NAMED_SQUARES = 16;
const NATURAL = new Intl.Collator("en", { numeric: true });

/** @type {Record<string, string>} */
const STATE_NOTES = { draining: "Finishes its jobs, and takes no more", drained: "Takes no jobs until it is resumed" };

/** @type {Record<string, (worker: Advert) => boolean>} */
const CONDITIONS = {
  "with notes": (worker) => notes(worker).length > 0,
  ready: (worker) => worker.state === "ready",
  busy: (worker) => worker.slots.active > 0,
  idle: (worker) => worker.state === "ready" && worker.slots.active === 0,
  resting: (worker) => worker.resting.length > 0,
  "GPU unused": (worker) => Boolean(worker.gpu_problem),
  draining: (worker) => worker.state === "draining",
  drained: (worker) => worker.state === "drained",
};

/** What keeps a worker, or its GPU, from work. @param {Advert} worker */
function notes({ state, resting, gpu_problem }) {
  return [
    STATE_NOTES[state],
    ...resting.map((rest) => `Rests from ${rest.model} for ${duration(rest.retry_in_s * 1000)}: ${rest.reason}`),
    gpu_problem && `GPU unused: ${gpu_problem}`,
  ].filter(Boolean);
}

/** @param {Advert} worker */
const hasTrouble = (worker) => worker.resting.length > 0 || Boolean(worker.gpu_problem);

/** @param {Advert[]} workers */
const inOrder = (workers) => workers.toSorted((a, b) => NATURAL.compare(a.host, b.host) || NATURAL.compare(a.id, b.id));

const noWorkers = () =>
  empty(
    "No live workers",
    "Submitted jobs wait until one joins. Start one with ",
    h("code", {}, "ortyard worker"),
    ".",
  );

/** A square for each worker, filled as far as its slots are. @param {Advert[]} workers */
export function workerMap(workers) {
  const squares = inOrder(workers).map((worker) => {
    const { id, state, slots } = worker;
    const load = `${slots.active} of ${plural(slots.total, "slot")} busy`;
    const square = h("span.square", {
      class: state !== "ready" ? "out" : hasTrouble(worker) && "troubled",
      style: { "--share": slots.active / slots.total || 0 },
    });
    const title = [`${id}: ${load}`, ...notes(worker)].join("\n");
    const link = { key: id, href: address("workers", { q: id }), title };
    if (workers.length <= NAMED_SQUARES)
      return h("a.named", link, square, id, h("span.faint", {}, state === "ready" ? load : state));
    // Among so many, the Workers page is the way for a keyboard.
    return h("a", { ...link, tabindex: -1 }, square);
  });
  const noted = workers.filter(CONDITIONS["with notes"]).length;
  const aside =
    noted > 0 &&
    h("a", { href: address("workers", { show: "with notes" }) }, `${noted} drained, resting or with an unused GPU`);
  return panel("Workers", aside, workers.length ? h("div.squares", {}, squares) : noWorkers());
}

/** @param {import("./app.js").Context} context @returns {import("./app.js").Page} */
export function workersPage({ filter, setFilters, redraw, button }) {
  /** @type {Advert[]} */
  let workers = [];
  /** The workers whose details show. A link to one worker opens it. */
  const opened = new Set([filter("q")]);

  /** @param {Advert} worker */
  function matches(worker) {
    const { id, host, state, flavour, pool, models, cards } = worker;
    const words = filter("q").toLowerCase().split(/\s+/);
    const text = [id, host, state, flavour, pool, ...models, ...cards.map((card) => card.name), ...notes(worker)];
    const known = text.join(" ").toLowerCase();
    return (
      words.every((word) => known.includes(word)) &&
      (CONDITIONS[filter("show")]?.(worker) ?? true) &&
      ["", flavour].includes(filter("flavour")) &&
      ["", pool].includes(filter("pool"))
    );
  }

  /** @param {Advert} worker */
  function actions({ id, state }) {
    /** @param {string} label @param {string} verb @param {string} hint */
    const order = (label, verb, hint) =>
      button({ label, hint, subject: id, path: `workers/${encodeURIComponent(id)}/${verb}` });
    return [
      state !== "drained" &&
        order("Drain now", "drain?now=true", "Put its jobs back in the queue, and end its runners"),
      state === "ready"
        ? order("Drain", "drain", "Finish its jobs, and take no more")
        : order("Resume", "resume", "Take jobs again"),
    ];
  }

  /** @param {Advert} worker */
  function rows(worker) {
    const { id, slots, cards, models } = worker;
    const isOpen = opened.has(id);
    const onclick = () => {
      if (!opened.delete(id)) opened.add(id);
      redraw();
    };
    const cardNames = [...new Set(cards.map((card) => card.name.replace(/^NVIDIA /, "")))].join(", ");
    const noted = notes(worker);
    const row = h(
      "tr",
      { key: id, class: isOpen && "open" },
      h("td", {}, h("button.disclose", { onclick, "aria-expanded": String(isOpen) }, id)),
      h("td", {}, badge(worker.state)),
      h("td", {}, worker.flavour, h("span.faint", {}, cards.length > 1 ? ` ${cards.length} × ` : " ", cardNames)),
      h("td", {}, worker.pool ?? NOTHING),
      h("td", {}, meter(slots.active / slots.total), ` ${slots.active}/${slots.total}`),
      h("td.number", {}, number(worker.jobs_per_s)),
      h("td.clip", { title: models.join(", ") }, models.join(", ") || NOTHING),
      h("td.clip.wide", { title: noted.join("\n"), class: hasTrouble(worker) ? "warn" : "faint" }, noted.join(" · ")),
      h("td.actions", {}, actions(worker)),
    );
    return [
      row,
      isOpen && h("tr.details", { key: `${id} details` }, h("td", { colspan: COLUMNS.length }, details(worker))),
    ];
  }

  return {
    title: "Workers",
    async load() {
      workers = inOrder((await get("workers")).workers);
    },
    draw() {
      const found = workers.filter(matches);
      /** @param {string} label @param {string} name @param {(?string)[]} values */
      const choice = (label, name, values) =>
        select(
          label,
          filter(name),
          values.filter((value) => value !== null),
          (value) => setFilters({ [name]: value }),
        );
      const search = h("input", {
        type: "search",
        placeholder: "Name, host, card, model or note",
        value: filter("q"),
        oninput: (/** @type {any} */ event) => setFilters({ q: event.target.value }),
      });
      const noMatch = empty("No live worker matches", h("a", { href: "#/workers" }, "Clear the filters"));
      const count = found.length < workers.length ? `${found.length} of ${workers.length}` : workers.length;
      return [
        h(
          "div.heading",
          {},
          h("h1", {}, "Workers ", h("small", {}, count)),
          h("label.field.search", {}, "Search", search),
          choice("Show", "show", Object.keys(CONDITIONS)),
          choice("Flavour", "flavour", workers.map((worker) => worker.flavour).sort()),
          choice("Pool", "pool", workers.map((worker) => worker.pool).sort()),
        ),
        h(
          "div.panel.compact",
          {},
          found.length ? table(COLUMNS, found.flatMap(rows)) : workers.length ? noMatch : noWorkers(),
        ),
      ];
    },
  };
}

/** @param {Advert} worker */
function details(worker) {
  const lines = (/** @type {import("./dom.js").Children} */ texts) => texts.map((text) => h("p", {}, text));
  const { free, waiting_runs } = worker.slots;
  return facts({
    Notes: lines(notes(worker)),
    Host: `${worker.host}, process ${worker.pid}`,
    Versions: `ortyard ${worker.version}, ONNX Runtime ${worker.runtime_version}`,
    Flavour: `${worker.flavour}: ${worker.flavour_reason}`,
    Cards: lines(
      worker.cards.map(
        (card) => `GPU ${card.index}: ${card.name}, ${bytes(card.memory_free)} of ${bytes(card.memory_total)} free`,
      ),
    ),
    "Free memory": bytes(worker.memory_free),
    Jobs: `${number(worker.jobs_done)} done, ${number(waiting_runs)} waiting, ${plural(free, "free slot")}`,
    Runners: lines(
      worker.runners.map((runner) => `${runner.model}: ${runner.busy_slots} of ${plural(runner.slots, "slot")} busy`),
    ),
    "Allowed paths": lines(worker.allowed_paths),
  });
}
