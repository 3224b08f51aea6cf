// The coordinator's HTTP API, and the shapes of its replies.

/**
 * @typedef {{code: string, message: string}} Failure
 * @typedef {{total: number, free: number, active: number, waiting_runs: number}} Slots
 * @typedef {{way: string, capability: string, model: string, digest: string, priority: string, flavour: string,
 *   pool: ?string, turn?: number, queued: number, leased: number, oldest_age_s: ?number}} Queue
 * @typedef {{version: string, nats_version: string, worker_count: number, slots: Slots, jobs_per_s: number,
 *   stored_jobs: number, queues: Queue[]}} Status
 * @typedef {{index: number, name: string, memory_total: number, memory_free: number}} Card
 * @typedef {{model: string, digest: string, code: string, reason: string, retry_in_s: number}} Rest
 * @typedef {{id: string, host: string, pid: number, version: string, state: string, flavour: string,
 *   flavour_reason: string, gpu_problem: ?string, runtime_version: string, cards: Card[], memory_free: number,
 *   pool: ?string, allowed_paths: string[], slots: Slots, models: string[], resting: Rest[], jobs_done: number,
 *   runners: {model: string, pid: number, slots: number, busy_slots: number}[], jobs_per_s: number}} Advert
 * @typedef {{name: string, capability: string, digest: string, revision: string, source: ?string, size: number}} Model
 * @typedef {{jobs_per_s: number, failed_per_s: number, p50_ms: ?number, p99_ms: ?number}} Rates
 * @typedef {{at_us: number, models: Record<string, Rates>}} Sample
 * @typedef {{step_s: number, trace_url: ?string, samples: Sample[]}} FarmHistory
 * @typedef {{id: string, state: string, code: ?string, model: string, capability: string, priority: string,
 *   pool: ?string, admitted_us: number, finished_us: ?number}} ListedJob
 * @typedef {{worker: string, at_us: number, cause: string, alone: boolean, detail: string}} Setback
 * @typedef {{queue_ms: number, load_ms: number, run_ms: number}} Timings
 * @typedef {{id?: string, state: string, error?: Failure, cached?: boolean, attempts?: number, history?: Setback[],
 *   trace_id?: string, model?: {name: string, revision: string, digest: string}, worker?: string, host?: string,
 *   flavour?: string, timings?: Timings, output?: any, output_ref?: {size: number}, frame?: number}} Result
 * @typedef {{capability: string, input: any, input_ref: ?{size: number}}} StoredInput
 */

const TOKEN_KEY = "ortyard-token";
const READ_TIMEOUT_MS = 8_000;
// Cancelling a long range takes a while.
const ORDER_TIMEOUT_MS = 120_000;
const RECONNECT_MS = 2_000;

export class ApiError extends Error {
  /** @param {number} status 0 if there was no reply. @param {Failure} failure */
  constructor(status, { code, message }) {
    super(message);
    this.status = status;
    this.code = code;
  }
}

/** @param {string} token */
export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

export const hasToken = () => sessionStorage.getItem(TOKEN_KEY) !== null;

/** @param {string} id */
export const jobPath = (id) => `jobs/${encodeURIComponent(id)}`;

/** @param {string} state */
export const isFinal = (state) => state !== "queued" && state !== "running";

const noReply = () => new ApiError(0, { code: "unreachable", message: "The coordinator did not answer." });

/** @param {string} path @param {RequestInit} options */
async function send(path, options) {
  const headers = new Headers(options.headers);
  if (hasToken()) headers.set("Authorization", `Bearer ${sessionStorage.getItem(TOKEN_KEY)}`);
  const response = await fetch(`v1/${path}`, { ...options, headers, cache: "no-store" }).catch(() => null);
  if (!response) throw noReply();
  if (response.ok) return response;
  // A proxy's own error page is not JSON.
  const body = await response.json().catch(() => null);
  const failure = body?.error?.message ? body.error : { code: "http", message: `HTTP status ${response.status}` };
  throw new ApiError(response.status, failure);
}

/** @param {string} method @param {string} path @param {number} timeoutMs @returns {Promise<any>} */
async function ask(method, path, timeoutMs) {
  const response = await send(path, { method, signal: AbortSignal.timeout(timeoutMs) });
  return response.json().catch(() => Promise.reject(noReply()));
}

/** @param {string} path Below `v1/`. */
export const get = (path) => ask("GET", path, READ_TIMEOUT_MS);

/** @param {string} path Below `v1/`. */
export const post = (path) => ask("POST", path, ORDER_TIMEOUT_MS);

/**
 * Reads server-sent events. `EventSource` cannot send a token.
 * @param {Response} response
 */
async function* events(response) {
  const reader = /** @type {ReadableStream} */ (response.body).pipeThrough(new TextDecoderStream()).getReader();
  let event = { event: "", id: "", data: "" };
  let rest = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (rest + read.value).split(/\r?\n/);
    rest = lines.pop() ?? "";
    for (const line of lines) {
      const [, field, value] = /^([^:]*):? ?(.*)$/s.exec(line) ?? [];
      if (field === "data") event.data += `${value}\n`;
      else if (field === "event" || field === "id") event[field] = value;
      else if (line === "") {
        if (event.data) yield event;
        event = { event: "", id: "", data: "" };
      }
    }
  }
}

/**
 * Passes on each chunk of a job once, across broken connections. Ends with the job, or on `signal`.
 * @param {string} id @param {(chunk: Result) => void} onChunk @param {AbortSignal} signal
 */
export async function followChunks(id, onChunk, signal) {
  /** @type {Record<string, string>} */
  const headers = {};
  while (!signal.aborted) {
    try {
      for await (const event of events(await send(`${jobPath(id)}/events`, { headers, signal }))) {
        if (event.event === "result") return;
        if (event.event !== "chunk") continue;
        headers["Last-Event-ID"] = event.id;
        onChunk(JSON.parse(event.data));
      }
    } catch (error) {
      // The page's own polling reports every other fault.
      if (error instanceof ApiError && error.status === 404) return;
    }
    await new Promise((resume) => setTimeout(resume, RECONNECT_MS));
  }
}
