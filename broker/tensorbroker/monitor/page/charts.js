// Charts of the history, drawn by uPlot. A chart with nothing to show, as on a relay, is hidden.
// A strip along the top of each chart marks the times at which there was a finding.

import { el, patch } from "./dom.js";
import { byteRate, bytes, clock, duration, number, percent, rate } from "./format.js";

const HEIGHT = 116;

// `floor` is the least top of the axis. A line is its label, its colour, and its column in the history.
const CHARTS = [
  {
    title: "Items moved",
    format: rate,
    floor: 1,
    lines: [
      ["in", "in", "in_rate"],
      ["out", "out", "out_rate"],
    ],
  },
  {
    title: "Items held",
    format: number,
    floor: 10,
    lines: [
      ["tables", "in", "in_tables"],
      ["queues", "out", "in_queues"],
    ],
  },
  {
    title: "Time spent waiting",
    format: percent,
    floor: 1,
    lines: [
      ["actors", "in", "writers_blocked"],
      ["learners", "out", "readers_blocked"],
    ],
  },
  {
    title: "Lag of weights",
    format: number,
    floor: 4,
    lines: [["most versions behind", "weights", "lag"]],
  },
  {
    title: "Share of one core",
    format: percent,
    floor: 1,
    lines: [
      ["process", "in", "cpu"],
      ["loop", "out", "busy"],
    ],
  },
  {
    title: "Loop latency",
    format: duration,
    floor: 0.001,
    lines: [
      ["mean", "in", "latency"],
      ["longest", "out", "max_latency"],
    ],
  },
  {
    title: "Memory",
    format: bytes,
    floor: 1e6,
    lines: [
      ["data", "in", "bytes"],
      ["resident", "out", "rss_bytes"],
    ],
  },
  {
    title: "Socket traffic",
    format: byteRate,
    floor: 1000,
    lines: [
      ["in", "in", "bytes_in_rate"],
      ["out", "out", "bytes_out_rate"],
    ],
  },
];

export class Charts {
  constructor(parent) {
    this.charts = CHARTS.map((design) => new Chart(parent, design));
  }

  draw(lately) {
    for (const chart of this.charts) chart.draw(lately);
  }
}

class Chart {
  constructor(parent, design) {
    this.design = design;
    this.findings = [];
    [this.time, this.legend] = [el("time"), el("p.legend")];
    const frame = el("div.frame");
    this.figure = el("figure.card", el("figcaption", el("h3", design.title), this.time, this.legend), frame);
    parent.append(this.figure);
    const hooks = { setCursor: [() => this.#label()], draw: [(plot) => markFindings(plot, this.findings)] };
    this.plot = new uPlot({ ...options(design), hooks }, [], frame);
    new ResizeObserver(
      () => frame.clientWidth && this.plot.setSize({ width: frame.clientWidth, height: HEIGHT }),
    ).observe(frame);
  }

  draw({ moments, findings }) {
    const lines = this.design.lines.map(([, , column]) => moments.map((moment) => moment[column] ?? null));
    // With no moments at all, the history is on its way, and the charts keep their places.
    if (moments.length > 0) this.figure.hidden = lines.flat().every((value) => value === null);
    this.findings = findings;
    this.plot.setData([moments.map((moment) => moment.time), ...lines]);
    this.#label();
  }

  /** The legend has the time and the figures under the pointer, or else the latest figures. */
  #label() {
    if (!this.plot) return;
    const {
      design: { lines, format },
      plot: { data, cursor },
    } = this;
    const figure = (line) => format(data[line + 1]?.at(cursor.idx ?? -1));
    patch(this.time, Number.isInteger(cursor.idx) && clock(data[0]?.[cursor.idx]));
    patch(
      this.legend,
      lines.map(([label, tone], line) => el(`span.${tone}`, `${label} `, el("strong", figure(line)))),
    );
  }
}

function markFindings(plot, findings) {
  const { ctx: canvas, bbox: box } = plot;
  const place = (time) => Math.max(box.left, plot.valToPos(time, "x", true));
  const thickness = 3 * devicePixelRatio;
  canvas.save();
  canvas.fillStyle = colour("amber")();
  for (const { began, ended } of findings.filter(({ ended }) => !ended || ended > plot.scales.x.min)) {
    const [left, right] = [place(began), place(ended ?? plot.scales.x.max)];
    canvas.fillRect(left, box.top - 2 * thickness, Math.max(right - left, thickness), thickness);
  }
  canvas.restore();
}

function options({ format, floor, lines }) {
  const axis = { stroke: colour("muted"), font: "11px Inter, system-ui, sans-serif", ticks: { show: false }, gap: 4 };
  const seconds = [15, 30, 60, 120, 180, 300, 600, 900, 1200, 1800, 3600];
  return {
    width: 240,
    height: HEIGHT,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, sync: { key: "charts" }, points: { size: 6 } },
    scales: {
      x: { time: false, range: ({ data: [times = []] }) => atLeastAMinute(times[0] ?? 0, times.at(-1) ?? 0) },
      y: { range: (_, __, top) => [0, top > floor ? 1.1 * top : floor] },
    },
    axes: [
      {
        ...axis,
        size: 22,
        gap: 8,
        space: 56,
        incrs: seconds,
        grid: { show: false },
        splits: (_, __, first, last, step) => backFrom(last, first, step),
        values: (_, times) => times.map((time) => ago(Math.round(times.at(-1) - time))),
      },
      {
        ...axis,
        size: 64,
        space: 19,
        grid: { stroke: colour("line"), width: 1 },
        values: (_, values) => values.map((value) => (value ? format(value) : "0")),
      },
    ],
    series: [
      {},
      ...lines.map(([label, tone]) => ({
        label,
        stroke: colour(tone),
        fill: colour(tone, "14"),
        width: 1.75,
        points: { show: false },
      })),
    ],
  };
}

/** A colour of theme.css, read at each drawing so that it follows the theme. */
const colour =
  (name, alpha = "") =>
  () =>
    getComputedStyle(document.body).getPropertyValue(`--${name}`).trim() + alpha;

const atLeastAMinute = (first, last) => [Math.min(first, last - 60), last];

const ago = (seconds) => (seconds === 0 ? "now" : seconds % 60 ? `−${seconds} s` : `−${seconds / 60} min`);

function backFrom(last, first, step) {
  const steps = Math.floor((last - first) / step);
  return Array.from({ length: steps + 1 }, (_, index) => last - (steps - index) * step);
}
