// Charts of the history, drawn by uPlot. A chart with nothing to show, as on a relay, is hidden.

import { el, patch } from "./dom.js";
import { byteRate, bytes, duration, number, percent, rate } from "./format.js";

const HEIGHT = 116;

// `floor` is the least top of the axis. A line is its label, its colour, and how to read it from a moment.
const CHARTS = [
  {
    title: "Items moved",
    format: rate,
    floor: 1,
    lines: [
      ["in", "in", ({ totals }) => totals?.inRate],
      ["out", "out", ({ totals }) => totals?.outRate],
    ],
  },
  {
    title: "Items held",
    format: number,
    floor: 10,
    lines: [
      ["tables", "in", ({ totals }) => totals?.inTables],
      ["queues", "out", ({ totals }) => totals?.inQueues],
    ],
  },
  {
    title: "Time spent waiting",
    format: percent,
    floor: 1,
    lines: [
      ["actors", "in", ({ totals }) => totals?.writersBlocked],
      ["learners", "out", ({ totals }) => totals?.readersBlocked],
    ],
  },
  {
    title: "Lag of weights",
    format: number,
    floor: 4,
    lines: [["most versions behind", "weights", ({ totals }) => totals?.lag]],
  },
  {
    title: "Share of one core",
    format: percent,
    floor: 1,
    lines: [
      ["process", "in", ({ broker }) => broker.cpu],
      ["loop", "out", ({ broker }) => broker.loop?.busy],
    ],
  },
  {
    title: "Loop latency",
    format: duration,
    floor: 0.001,
    lines: [
      ["mean", "in", ({ broker }) => broker.loop?.latency],
      ["longest", "out", ({ broker }) => broker.loop?.max_latency],
    ],
  },
  {
    title: "Memory",
    format: bytes,
    floor: 1e6,
    lines: [
      ["data", "in", ({ broker }) => broker.bytes],
      ["resident", "out", ({ broker }) => broker.rss_bytes],
    ],
  },
  {
    title: "Socket traffic",
    format: byteRate,
    floor: 1000,
    lines: [
      ["in", "in", ({ broker }) => broker.bytes_in_rate],
      ["out", "out", ({ broker }) => broker.bytes_out_rate],
    ],
  },
];

export class Charts {
  constructor(parent) {
    this.charts = CHARTS.map((design) => new Chart(parent, design));
  }

  draw(history, namespace) {
    const moments = history.moments.map((moment) => ({ ...moment, totals: moment.totals.get(namespace) }));
    for (const chart of this.charts) chart.draw(moments);
  }
}

class Chart {
  constructor(parent, design) {
    this.design = design;
    this.legend = el("p.legend");
    const frame = el("div.frame");
    this.figure = el("figure.card", el("figcaption", el("h3", design.title), this.legend), frame);
    parent.append(this.figure);
    this.plot = new uPlot({ ...options(design), hooks: { setCursor: [() => this.#label()] } }, [], frame);
    new ResizeObserver(
      () => frame.clientWidth && this.plot.setSize({ width: frame.clientWidth, height: HEIGHT }),
    ).observe(frame);
  }

  draw(moments) {
    const lines = this.design.lines.map(([, , read]) => moments.map((moment) => read(moment) ?? null));
    this.figure.hidden = lines.flat().every((value) => value === null);
    this.plot.setData([moments.map((moment) => moment.time), ...lines]);
    this.#label();
  }

  /** The legend has the figures under the pointer, or else the latest. */
  #label() {
    if (!this.plot) return;
    const {
      design: { lines, format },
      plot: { data, cursor },
    } = this;
    const figure = (line) => format(data[line + 1]?.at(cursor.idx ?? -1));
    patch(
      this.legend,
      lines.map(([label, tone], line) => el(`span.${tone}`, `${label} `, el("strong", figure(line)))),
    );
  }
}

function options({ format, floor, lines }) {
  const axis = { stroke: colour("muted"), font: "11px Inter, system-ui, sans-serif", ticks: { show: false }, gap: 4 };
  const seconds = [15, 30, 60, 120, 180, 300, 600];
  return {
    width: 240,
    height: HEIGHT,
    padding: [8, 24, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false }, sync: { key: "charts" }, points: { size: 6 } },
    scales: {
      x: { time: false, range: (_, first, last) => [Math.min(first, last - 60), last] },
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

const ago = (seconds) => (seconds === 0 ? "now" : seconds % 60 ? `−${seconds} s` : `−${seconds / 60} min`);

function backFrom(last, first, step) {
  const steps = Math.floor((last - first) / step);
  return Array.from({ length: steps + 1 }, (_, index) => last - (steps - index) * step);
}
