// The models in the farm's store.

import { get } from "./api.js";
import { NOTHING, address, bytes, empty, h, number, plural, shortDigest, table } from "./dom.js";

const COLUMNS = ["Model", "Capability", "Source", "Revision", "Digest", ">Size", ">Loaded on", ">Queued"];

/** @returns {import("./app.js").Page} */
export function modelsPage() {
  /** @type {import("./api.js").Model[]} */
  let models;
  /** @type {import("./api.js").Advert[]} */
  let workers;

  /** @param {import("./api.js").Model} model @param {import("./api.js").Queue[]} queues */
  function row({ name, capability, source, revision, digest, size }, queues) {
    const loaded = workers.filter((worker) => worker.models.includes(name)).length;
    const own = queues.filter((queue) => queue.model === name && queue.capability !== "group");
    const queued = own.reduce((sum, queue) => sum + queue.queued, 0);
    return h(
      "tr",
      { key: name },
      h("td", {}, h("a", { href: address("jobs", { model: name }) }, name)),
      h("td", {}, h("span.chip", {}, capability)),
      h("td.clip.wide", { title: source, class: !source && "faint" }, source || "from disk"),
      h("td", {}, shortDigest(revision)),
      h("td", {}, shortDigest(digest)),
      h("td.number", {}, bytes(size)),
      h(
        "td.number",
        {},
        loaded ? h("a", { href: address("workers", { q: name }) }, plural(loaded, "worker")) : NOTHING,
      ),
      h("td.number", { class: !queued && "faint" }, number(queued)),
    );
  }

  return {
    title: "Models",
    async load() {
      [{ data: models }, { workers }] = await Promise.all([get("models"), get("workers")]);
    },
    draw({ queues }) {
      const rows = models.map((model) => row(model, queues));
      const none = empty("No models", "Add one with ", h("code", {}, "ortyard model add Xenova/all-MiniLM-L6-v2"), ".");
      return [
        h("div.heading", {}, h("h1", {}, "Models ", h("small", {}, models.length))),
        h("div.panel", {}, rows.length ? table(COLUMNS, rows) : none),
      ];
    },
  };
}
