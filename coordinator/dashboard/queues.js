// The first page: the farm's load, its rates and latencies, and its queues.

import { get } from "./api.js";
import { NOTHING, address, clock, duration, empty, h, meter, number, panel, plural, table } from "./dom.js";
import { plot } from "./plot.js";
import { workerMap } from "./workers.js";

/** @import {Advert, FarmHistory, Queue, Sample, Status} from "./api.js" */
/** @import {Child} from "./dom.js" */

const COLOURS = 7;
const LATENCY_TICKS_MS = [0.01, 0.1, 1, 10, 100, 1e3, 10e3, 60e3, 600e3, 3600e3, 24 * 3600e3, 240 * 3600e3];
const PRIORITIES = ["high", "normal", "low"];

/** @param {number[]} values */
const sum = (values) => values.reduce((a, b) => a + b, 0);

/** @param {Sample} sample */
const failures = (sample) => sum(Object.values(sample.models).map((rates) => rates.failed_per_s));

/** @param {import("./app.js").Context} context @returns {import("./app.js").Page} */
export function queuesPage(context) {
  /** @type {FarmHistory} */
  let history;
  /** @type {Advert[]} */
  let workers;
  /** @type {?number} */
  let pointedAt = null;
  /** Each model keeps its colour while others come and go. @type {Map<string, string>} */
  const colours = new Map();

  /** @param {string} model */
  function colour(model) {
    if (!colours.has(model)) colours.set(model, `var(--series-${colours.size % COLOURS})`);
    return colours.get(model) ?? "";
  }

  /** @param {?number} time */
  function point(time) {
    pointedAt = time;
    context.redraw();
  }

  function plots() {
    const { samples } = history;
    const models = [...new Set(samples.flatMap((sample) => Object.keys(sample.models)))].sort();
    if (!models.length) {
      const advice = ["Rates and latencies appear here once a job ends. Try ", h("code", {}, "ortyard run MODEL"), "."];
      return panel("Rate and latency", null, empty("No job has ended in the last ten minutes", advice));
    }
    const times = samples.map((sample) => sample.at_us);
    const cursor = pointedAt !== null && times.includes(pointedAt) ? times.indexOf(pointedAt) : null;
    const sample = samples[cursor ?? samples.length - 1];
    const when = h("span.faint", {}, cursor === null ? "now" : clock(sample.at_us));
    /** @param {string} model @param {keyof import("./api.js").Rates} field @param {?number} absent */
    const line = (model, field, absent) => ({
      colour: colour(model),
      values: samples.map((sample) => sample.models[model]?.[field] ?? absent),
    });
    /** @type {import("./plot.js").Line[]} */
    const rates = models.map((model) => ({ ...line(model, "jobs_per_s", 0), look: "area" }));
    const hasFailures = samples.some(failures);
    // Away from failures, their line would only paint the axis red.
    const failed = samples.map(failures).map((rate, i, all) => (rate || all[i - 1] || all[i + 1] ? rate : null));
    if (hasFailures) rates.push({ colour: "var(--bad)", values: failed });
    /** @type {import("./plot.js").Line[]} */
    const latencies = models.flatMap((model) => [
      line(model, "p50_ms", null),
      { ...line(model, "p99_ms", null), look: "thin" },
    ]);
    /** @param {string} model */
    function latency(model) {
      const { p50_ms, p99_ms } = sample.models[model] ?? {};
      return typeof p50_ms === "number" ? `${duration(p50_ms)} / ${duration(p99_ms ?? p50_ms)}` : NOTHING;
    }
    const shared = { times, cursor, point };
    return h(
      "div.pair",
      {},
      panel(
        "Jobs a second",
        when,
        plot({ ...shared, label: "Jobs a second", lines: rates, format: number }),
        h(
          "ul.legend",
          {},
          models.map((model) => entry(model, colour(model), number(sample.models[model]?.jobs_per_s ?? 0))),
          hasFailures && entry("failed", "var(--bad)", number(failures(sample))),
        ),
      ),
      panel(
        "Latency",
        h("span.faint", {}, "median / 99th percentile (thin)"),
        plot({ ...shared, label: "Latency", lines: latencies, format: duration, logTicks: LATENCY_TICKS_MS }),
        h(
          "ul.legend",
          {},
          models.map((model) => entry(model, colour(model), latency(model))),
        ),
      ),
    );
  }

  return {
    title: "Queues",
    async load() {
      [history, { workers }] = await Promise.all([get("history"), get("workers")]);
    },
    draw(status) {
      // A group's own queue holds no work: its parts are in their model's.
      const queues = status.queues.filter((queue) => queue.capability !== "group");
      return [
        h("h1.unseen", {}, "Queues"),
        figures(status, queues, workers),
        plots(),
        panel("Queues", null, queueTable(queues, workers)),
        workerMap(workers),
      ];
    },
  };
}

/** @param {string} name @param {string} colour @param {Child} value */
const entry = (name, colour, value) =>
  h("li", {}, h("i.swatch", { style: { color: colour } }), name, h("b", {}, value));

/** @param {Status} status @param {Queue[]} queues @param {Advert[]} workers */
function figures({ slots, jobs_per_s, stored_jobs }, queues, workers) {
  /** @param {string} name @param {Child} value @param {Child} note */
  const figure = (name, value, note) =>
    h("div.panel.figure", {}, h("h2", {}, name), h("b", {}, value), h("p", {}, note));
  const queued = sum(queues.map((queue) => queue.queued));
  const oldest = Math.max(0, ...queues.map((queue) => queue.oldest_age_s ?? 0));
  const out = workers.filter((worker) => worker.state !== "ready").length;
  const onGpu = workers.filter((worker) => worker.flavour !== "cpu").length;
  return h(
    "div.figures",
    {},
    figure("Jobs a second", number(jobs_per_s), `${plural(stored_jobs, "job")} stored`),
    figure("Queued", number(queued), queued ? `the oldest for ${duration(oldest * 1000)}` : "nothing waits"),
    figure(
      "Busy slots",
      [number(slots.active), h("small", {}, ` of ${number(slots.total)}`)],
      meter(slots.active / slots.total),
    ),
    figure("Workers", number(workers.length), [`${onGpu} on GPUs`, out > 0 && `, ${out} draining or drained`]),
  );
}

/** Whether the worker would pull from the queue now. @param {Advert} worker @param {Queue} queue */
function serves(worker, { flavour, pool, digest }) {
  const fits = flavour === "any" || flavour === worker.flavour || (flavour === "gpu" && worker.flavour !== "cpu");
  const rests = worker.resting.some((rest) => rest.digest === digest);
  return fits && !rests && worker.state === "ready" && (!pool || pool === worker.pool);
}

/** Joins the queues that differ only in the group whose turn they hold. @param {Queue[]} queues */
function joinTurns(queues) {
  /** @type {Map<string, Queue>} */
  const joined = new Map();
  for (const queue of queues) {
    const { model, way, priority, flavour, pool, digest } = queue;
    const key = [model, way, PRIORITIES.indexOf(priority), flavour, pool, digest].join(" ");
    const other = joined.get(key);
    joined.set(key, {
      ...queue,
      queued: queue.queued + (other?.queued ?? 0),
      leased: queue.leased + (other?.leased ?? 0),
      oldest_age_s: Math.max(queue.oldest_age_s ?? 0, other?.oldest_age_s ?? 0),
    });
  }
  return [...joined].sort(([a], [b]) => (a < b ? -1 : 1));
}

/** @param {Queue[]} queues @param {Advert[]} workers */
function queueTable(queues, workers) {
  if (!queues.length) return empty("No queues", "A queue appears with the first job for a model.");
  const rows = joinTurns(queues).map(([key, queue]) => {
    const able = workers.filter((worker) => serves(worker, queue)).length;
    return h(
      "tr",
      { key },
      h("td", {}, h("a", { href: address("jobs", { model: queue.model }), title: queue.digest }, queue.model)),
      [queue.way, queue.priority, queue.flavour, queue.pool ?? NOTHING].map((text) => h("td", {}, text)),
      h("td.number", {}, able || !queue.queued ? number(able) : h("span.bad", {}, "none can take it")),
      [queue.queued, queue.leased].map((count) => h("td.number", { class: !count && "faint" }, number(count))),
      h("td.number", {}, queue.oldest_age_s ? duration(queue.oldest_age_s * 1000) : NOTHING),
    );
  });
  return table(["Model", "Way", "Priority", "Flavour", "Pool", ">Workers", ">Queued", ">Leased", ">Oldest"], rows);
}
