// Plots: lines over time, and a grid of many cells.

import { clock, h } from "./dom.js";

/**
 * @typedef {object} Line
 * @property {string} colour A CSS colour.
 * @property {(?number)[]} values One for each time, or null for a gap.
 * @property {"area" | "thin"} [look]
 *
 * @typedef {object} Plot
 * @property {string} label
 * @property {number[]} times In microseconds, oldest first. There is at least one.
 * @property {Line[]} lines
 * @property {(value: number) => string} format
 * @property {number[]} [logTicks] Makes the scale logarithmic.
 * @property {?number} cursor The index of the time to mark.
 * @property {(time: ?number) => void} point Called with the time that the user points at.
 */

const SIZE = 1000;
const SHORTEST_US = 30e6;

/** @typedef {{ticks: number[], share: (value: number) => number}} Scale */

/** @param {number[]} values @returns {Scale} */
function linearScale(values) {
  const rough = (values.reduce((a, b) => Math.max(a, b), 0) || 4) / 4;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 1.5, 2, 2.5, 3, 4, 5, 7.5].find((factor) => factor * power >= rough) ?? 10);
  return { ticks: [0, 1, 2, 3, 4].map((index) => index * step), share: (value) => value / (4 * step) };
}

/** @param {number[]} values @param {number[]} steps The ticks to choose from, rising. @returns {Scale} */
function logScale(values, steps) {
  const least = values.reduce((a, b) => Math.min(a, b), Infinity);
  const most = values.reduce((a, b) => Math.max(a, b), 0);
  const first = Math.min(steps.filter((step, index) => index > 0 && step <= least).length, steps.length - 2);
  const last = Math.max(steps.filter((step) => step < most).length, first + 1);
  const ticks = steps.slice(first, last + 1);
  const [low, high] = [ticks[0], ticks[ticks.length - 1]];
  return { ticks, share: (value) => Math.log(Math.max(value, low) / low) / Math.log(high / low) };
}

/** @param {Plot} plot */
export function plot({ label, times, lines, format, logTicks, cursor, point }) {
  const last = times.length - 1;
  const span = Math.max(times[last] - times[0], SHORTEST_US);
  const start = times[last] - span;
  const known = lines.flatMap((line) => line.values.filter((value) => value !== null));
  const scale = logTicks ? logScale(known, logTicks) : linearScale(known);
  const across = (/** @type {number} */ index) => (times[index] - start) / span;
  const x = (/** @type {number} */ index) => (across(index) * SIZE).toFixed(1);

  const paths = lines.map(({ colour, values, look }) => {
    const steps = values.map((value, index) => {
      if (value === null) return "";
      const at = `${x(index)} ${((1 - scale.share(value)) * SIZE).toFixed(1)}`;
      // `h0` makes a dot of a value between two gaps.
      return (values[index - 1] ?? null) === null ? `M${at}h0` : `L${at}`;
    });
    const [d, style] = [steps.join(""), { color: colour }];
    return [
      look === "area" && h("path.area", { d: `${d}V${SIZE}H${x(0)}Z`, style }),
      h("path.line", { d, style, class: look === "thin" && look }),
    ];
  });

  /** @param {PointerEvent & {currentTarget: Element}} event */
  function onpointermove(event) {
    const box = event.currentTarget.getBoundingClientRect();
    const time = start + ((event.clientX - box.left) / box.width) * span;
    point(times.reduce((best, other) => (Math.abs(other - time) < Math.abs(best - time) ? other : best)));
  }
  /** @param {KeyboardEvent} event */
  function onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (step) point(times[Math.max(0, Math.min(last, (cursor ?? last) + step))]);
  }
  const leave = () => point(null);
  const handlers = { onpointermove, onkeydown, onpointerleave: leave, onblur: leave };

  return h(
    "div.plot",
    {},
    h(
      "div.lines",
      { tabindex: 0, role: "img", "aria-label": `${label}. The arrow keys choose a time.`, ...handlers },
      scale.ticks.map((tick) =>
        h("div.tick", { style: { bottom: `${scale.share(tick) * 100}%` } }, h("span", {}, format(tick))),
      ),
      h("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none" }, paths),
      cursor !== null && h("div.cursor", { style: { left: `${across(cursor) * 100}%` } }),
    ),
    h(
      "div.times",
      {},
      [0, 0.5, 1].map((share) => h("span", {}, clock(start + share * span))),
    ),
  );
}

/**
 * @typedef {object} Grid
 * @property {string} label
 * @property {number[]} names Of the cells. Each row shows that of its first.
 * @property {string[]} colours The name of a CSS variable for each cell.
 * @property {?number} hovered
 * @property {?number} chosen
 * @property {(index: ?number) => void} hover
 * @property {(index: number) => void} choose
 */

const GUTTER = 52;

/** Rows hold a round number of cells, which shrink as they grow in number. @param {Element} canvas @param {number} count */
function layOut(canvas, count) {
  const room = Math.max(canvas.clientWidth - GUTTER, 100);
  const wanted = Math.max(6, Math.min(28, Math.sqrt((room * 340) / count)));
  const columns = [200, 150, 100, 75, 50, 40, 25, 20].find((columns) => room / columns >= wanted * 0.8) ?? 10;
  return { columns, pitch: Math.floor(room / columns) };
}

/** A canvas, because a range may have 100,000 frames. @param {Grid} grid */
export function gridPlot({ label, names, colours, hovered, chosen, hover, choose }) {
  /** @param {HTMLCanvasElement} canvas */
  function drawn(canvas) {
    const { columns, pitch } = layOut(canvas, names.length);
    const height = Math.ceil(names.length / columns) * pitch + 4;
    // Browsers draw nothing on a canvas with a longer side.
    const density = Math.min(devicePixelRatio, 16_000 / height);
    canvas.style.height = `${height}px`;
    [canvas.width, canvas.height] = [canvas.clientWidth * density, height * density];
    const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
    const style = getComputedStyle(canvas);
    const side = pitch - (pitch > 11 ? 2 : 1);
    const left = (/** @type {number} */ index) => GUTTER + (index % columns) * pitch;
    const top = (/** @type {number} */ index) => 2 + Math.floor(index / columns) * pitch;
    pen.scale(density, density);
    colours.forEach((colour, index) => {
      if (colour !== colours[index - 1]) pen.fillStyle = style.getPropertyValue(colour);
      pen.fillRect(left(index), top(index), side, side);
    });
    Object.assign(pen, { font: `11px ${style.fontFamily}`, textAlign: "right", textBaseline: "middle", lineWidth: 2 });
    pen.fillStyle = style.getPropertyValue("--faint");
    for (let index = 0; index < names.length; index += columns * Math.ceil(16 / pitch)) {
      pen.fillText(String(names[index]), GUTTER - 8, Math.max(top(index) + side / 2, 6));
    }
    pen.strokeStyle = style.getPropertyValue("--text");
    for (const index of [hovered, chosen]) if (index !== null) pen.strokeRect(left(index), top(index), side, side);
  }

  /** @param {MouseEvent & {target: Element}} event */
  function cellAt({ target, offsetX, offsetY }) {
    const { columns, pitch } = layOut(target, names.length);
    const column = Math.floor((offsetX - GUTTER) / pitch);
    const index = Math.floor(Math.max(offsetY - 2, 0) / pitch) * columns + column;
    return column >= 0 && column < columns && index < names.length ? index : null;
  }

  /** @param {KeyboardEvent & {target: Element}} event */
  function onkeydown(event) {
    const { columns } = layOut(event.target, names.length);
    const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
    const step = { ...steps, Home: -Infinity, End: Infinity }[event.key];
    if (!step || event.altKey || event.metaKey) return;
    event.preventDefault();
    const from = chosen ?? (Number.isFinite(step) ? -step : 0);
    choose(Math.max(0, Math.min(names.length - 1, from + step)));
  }

  return h("canvas", {
    tabindex: 0,
    role: "application",
    "aria-label": label,
    drawn,
    onkeydown,
    onpointermove: (/** @type {any} */ event) => hover(cellAt(event)),
    onpointerleave: () => hover(null),
    onclick(/** @type {any} */ event) {
      const index = cellAt(event);
      if (index !== null) choose(index);
    },
  });
}
