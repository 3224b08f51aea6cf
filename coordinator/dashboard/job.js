// One job: its result, its attempts and, for a range, its frames.

import { followChunks, get, isFinal, jobPath } from "./api.js";
import {
  badge,
  bytes,
  duration,
  facts,
  h,
  jobAddress,
  jobLink,
  number,
  panel,
  plural,
  shortDigest,
  table,
  time,
  workerLink,
} from "./dom.js";
import { gridPlot } from "./plot.js";

/** @import {Failure, Result, StoredInput, Timings} from "./api.js" */
/** @import {Context} from "./app.js" */

const PREVIEW_CHARACTERS = 4_000;
const LISTED_FAILURES = 20;
const CHUNKS_REDRAW_MS = 200;
const FRAME_STATES = ["succeeded", "skipped", "failed", "cancelled", "waiting"];

/** @type {Record<string, string>} */
const CAUSES = {
  worker_lost: "The worker was lost",
  runner_died: "The runner died",
  model_failed: "The model failed",
  not_loaded: "The model did not load",
  files: "A file could not be used",
};

/**
 * Cancel for a job that has not ended, and Retry for one that has.
 * @param {Context} context @param {string} id @param {string} state @param {(result: Result) => void} [ended]
 */
export function jobButton({ button }, id, state, ended) {
  if (!isFinal(state)) return button({ label: "Cancel", subject: id, path: `${jobPath(id)}/cancel`, done: ended });
  const done = (/** @type {{id: string}} */ receipt) => location.assign(jobAddress(receipt.id));
  return button({
    label: "Retry",
    subject: id,
    path: `${jobPath(id)}/retry`,
    hint: "Submit it again as a new job",
    done,
  });
}

/** @param {Context} context @param {string} id @returns {import("./app.js").Page} */
export function jobPage(context, id) {
  /** @type {Result} */
  let job;
  /** @type {StoredInput | undefined} */
  let stored;
  /** @type {?string | undefined} */
  let traceUrl;
  /** @type {ReturnType<typeof frameGrid> | undefined} */
  let grid;

  return {
    title: id,
    async load() {
      if (traceUrl === undefined) traceUrl = (await get("history")).trace_url;
      if (!job || !isFinal(job.state)) job = await get(jobPath(id));
      // A result is worth showing also when its input is gone.
      stored ??= await get(`${jobPath(id)}/input`).catch((error) =>
        error.status === 404 ? { capability: "", input: null, input_ref: null } : undefined,
      );
      const frames = stored?.capability === "group" && stored.input?.frames;
      if (frames) grid ??= frameGrid(context, id, parseFrames(frames));
    },
    draw() {
      const [, group] = /^(.+)~part\d+$/.exec(id) ?? [];
      const trace = job.trace_id && traceUrl && /^https?:/.test(traceUrl) && traceUrl + job.trace_id;
      const input = stored && preview("Input", stored.input, stored.input_ref);
      const output = preview("Output", job.output, job.output_ref);
      return [
        h(
          "div.heading.job",
          {},
          h("h1", {}, h("span.mono", {}, id), badge(job.state)),
          trace && h("a.button", { href: trace, target: "_blank", rel: "noreferrer" }, "Open trace in Jaeger"),
          // A range is retried for its failed frames.
          !(grid && job.state === "succeeded") && jobButton(context, id, job.state),
        ),
        job.error && job.state !== "cancelled" && failure(job.error),
        grid?.draw(job),
        h(
          "div.pair",
          {},
          panel(
            "Details",
            null,
            facts({
              Kind: grid ? "range" : stored?.capability,
              "Part of": group && jobLink(group),
              Model: job.model && [job.model.name, " ", shortDigest(job.model.digest)],
              ...whereItRan(job),
              Cache: job.cached && "answered from the cache",
              Trace: job.trace_id && h("code", {}, job.trace_id),
              Result: !isFinal(job.state) && "none yet",
            }),
          ),
          job.timings && !grid && panel("Timings", null, timings(job.timings)),
          grid && input,
        ),
        attempts(job),
        !grid && (input || output) && h("div.pair", {}, input, output),
      ];
    },
  };
}

/** @param {Failure} error */
const failure = ({ code, message }) => h("p.notice", {}, h("code", {}, code), " ", message);

/** @param {Result} result */
const whereItRan = ({ worker, host, flavour, attempts }) => ({
  Worker: worker && workerLink(worker),
  Host: host,
  Flavour: flavour,
  Attempts: attempts,
});

/** @param {Timings} timings */
function timings({ queue_ms, load_ms, run_ms }) {
  const total = queue_ms + load_ms + run_ms || 1;
  let before = 0;
  const stages = Object.entries({ Queue: queue_ms, "Model load": load_ms, Run: run_ms }).map(([name, ms]) => {
    const style = { left: `${(before / total) * 100}%`, width: `${(ms / total) * 100}%` };
    before += ms;
    return h("li", {}, name, h("span.track", {}, h("i", { style })), h("b", {}, duration(ms)));
  });
  return h("ul.stages", {}, stages);
}

/** @param {Result} job */
function attempts({ history, state, worker, error }) {
  if (!history?.length) return null;
  const rows = history.map(({ at_us, worker, cause, alone, detail }) =>
    h(
      "tr",
      {},
      h("td", {}, time(at_us)),
      h("td", {}, workerLink(worker)),
      h("td", {}, CAUSES[cause] ?? cause, h("span.faint", {}, alone ? ", while it ran alone" : "")),
      h("td.prose", {}, detail),
    ),
  );
  const last = [h("span.faint", {}, "In the end"), worker && workerLink(worker), badge(state), error?.code];
  rows.push(
    h(
      "tr",
      {},
      last.map((cell) => h("td", {}, cell)),
    ),
  );
  return panel("Attempts", null, table(["Time", "Worker", "What happened", "Detail"], rows));
}

/** Results never change, and a large one is slow to print. @type {WeakMap<object, string>} */
const printed = new WeakMap();

/** @param {string} title @param {any} json @param {?{size: number} | undefined} object */
function preview(title, json, object) {
  if (object) return panel(title, null, h("p.faint.body", {}, `${bytes(object.size)} in the object store`));
  if (!json || typeof json !== "object") return null;
  if (!printed.has(json)) printed.set(json, JSON.stringify(json, null, 2));
  const text = printed.get(json) ?? "";
  const cut =
    text.length > PREVIEW_CHARACTERS && h("span.faint", {}, `the first ${number(PREVIEW_CHARACTERS)} characters`);
  return panel(title, cut, h("pre", { tabindex: 0 }, text.slice(0, PREVIEW_CHARACTERS)));
}

/** @param {string} text As `1001-1240,1300,1400-1500x2,-5--1`. */
function parseFrames(text) {
  const frames = [];
  for (const [, first, last = first, step = "1"] of text.matchAll(/(-?\d+)(?:-(-?\d+)(?:x(\d+))?)?/g)) {
    for (let frame = +first; frame <= +last; frame += +step || 1) frames.push(frame);
  }
  return frames;
}

/** Follows the frames of a range until the page is left. @param {Context} context @param {string} id @param {number[]} frames */
function frameGrid({ redraw, signal }, id, frames) {
  /** @type {Map<number | undefined, Result>} */
  const results = new Map();
  /** @type {?number} */
  let hovered = null;
  /** @type {?number} */
  let chosen = null;
  let isComplete = false;
  let timer = 0;

  /** @param {Result} chunk */
  function keep({ frame, state, error, worker, host, flavour, attempts, timings, output }) {
    results.set(frame, { state: output?.skipped ? "skipped" : state, error, worker, host, flavour, attempts, timings });
    timer ||= setTimeout(() => {
      timer = 0;
      redraw();
    }, CHUNKS_REDRAW_MS);
  }
  followChunks(id, keep, signal).then(() => {
    isComplete = true;
    redraw();
  });

  /** @param {Result} job */
  function states(job) {
    // A frame has no chunk if it never ran, or if the range stores none.
    const failed = new Set(parseFrames(job.output?.failed_frames ?? ""));
    /** @param {number} frame */
    function unreported(frame) {
      if (!isComplete || !isFinal(job.state)) return "waiting";
      if (job.state === "cancelled" || !job.output) return job.state;
      return failed.has(frame) ? "failed" : "succeeded";
    }
    return frames.map((frame) => results.get(frame)?.state ?? unreported(frame));
  }

  /** @param {number} index @param {string} [text] */
  const link = (index, text = String(frames[index])) => jobLink(`${id}~part${index + 1}`, text);

  /** @param {?number} index @param {string[]} all */
  function inspector(index, all) {
    if (index === null) return h("p.faint", {}, "Point at a frame, click it, or use the arrow keys.");
    const result = results.get(frames[index]);
    return [
      h("h3", {}, link(index, `Frame ${frames[index]}`), badge(all[index])),
      result && facts({ ...whereItRan(result), Run: result.timings && duration(result.timings.run_ms) }),
      result?.error && failure(result.error),
    ];
  }

  /** @param {string[]} all */
  function failures(all) {
    const failed = all.flatMap((state, index) => (state === "failed" && results.has(frames[index]) ? [index] : []));
    const rows = failed.slice(0, LISTED_FAILURES).map((index) => {
      const { worker, host, error } = /** @type {Result} */ (results.get(frames[index]));
      const cells = [link(index), worker && workerLink(worker), host, h("code.bad", {}, error?.code)];
      return h(
        "tr",
        { key: index },
        cells.map((cell) => h("td", {}, cell)),
        h("td.prose", {}, error?.message),
      );
    });
    const cut =
      failed.length > rows.length && h("span.faint", {}, `the first ${rows.length} of ${number(failed.length)}`);
    return rows.length > 0 && panel("Failed frames", cut, table(["Frame", "Worker", "Host", "Code", "Message"], rows));
  }

  return {
    /** @param {Result} job */
    draw(job) {
      const all = states(job);
      const legend = FRAME_STATES.map((state) => {
        const count = all.reduce((sum, other) => sum + Number(other === state), 0);
        const swatch = h("i.swatch", { style: { color: `var(--frame-${state})` } });
        return count > 0 && h("li", {}, swatch, state, h("b", {}, number(count)));
      });
      const cells = gridPlot({
        label: `${plural(frames.length, "frame")}. The arrow keys choose one.`,
        names: frames,
        colours: all.map((state) => `--frame-${state}`),
        hovered,
        chosen,
        hover(index) {
          if (index !== hovered) redraw();
          hovered = index;
        },
        choose(index) {
          [chosen, hovered] = [index, null];
          redraw();
        },
      });
      const aside = h("aside", { "aria-live": "polite" }, inspector(hovered ?? chosen, all));
      return [panel("Frames", h("ul.legend", {}, legend), h("div.frames", {}, cells, aside)), failures(all)];
    },
  };
}
