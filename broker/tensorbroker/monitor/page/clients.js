// The clients, a page at a time: those that are connected, or those that left and why.

import { el } from "./dom.js";
import { byteRate, count, duration, rate } from "./format.js";
import { lag } from "./lanes.js";
import { empty, name } from "./parts.js";

export const PAGE_SIZE = 20;

const REASONS = {
  closed: ["plain", "said goodbye"],
  disconnected: ["warning", "killed, or stopped reading"],
  silent: ["warning", "frozen, or cut off"],
  revoked: ["critical", "its key was revoked"],
};

// A column is its heading, its class, and how to fill a cell. A narrow window drops those marked `wide`.
const WHO = [
  ["Name", "who", (client) => name("div", client.name)],
  ["Namespace", "wide", (client) => name("div", client.namespace)],
  ["Host", "wide", (client) => name("div", client.host)],
  ["Pid", "wide.figure", (client) => client.pid],
];

const LISTS = {
  clients: {
    label: "Connected",
    nobody: "No client is connected",
    columns: [
      ...WHO,
      ["Transport", "wide", (client) => name("div", client.relay ? `relay on ${client.relay}` : client.transport)],
      ["Items in", "figure", (client) => moving(client.items_in_rate, rate)],
      ["Items out", "figure", (client) => moving(client.items_out_rate, rate)],
      ["Traffic", "wide.figure", (client) => moving(client.bytes_in_rate + client.bytes_out_rate, byteRate)],
      ["Waiting", "wide.figure", (client) => moving(client.waiting, count)],
      ["Weights", "weights", (client) => Object.entries(client.weights ?? {}).map(subscription)],
      ["Last heard", "figure", (client) => ago(client.silent_seconds)],
    ],
  },
  departed: {
    label: "Left",
    nobody: "No client has left",
    columns: [
      ...WHO,
      ["Why", "why", ({ reason }) => why(reason)],
      ["Items in", "wide.figure", (client) => moving(client.items_in, count)],
      ["Items out", "wide.figure", (client) => moving(client.items_out, count)],
      ["Stayed", "wide.figure", (client) => duration(client.connected_seconds)],
      ["Left", "figure", (client) => ago(client.seconds_ago)],
    ],
  },
};

export function clients(stats, { list }) {
  const { paging } = stats;
  if (stats.broker.upstream) return null; // A relay's clients are listed by its broker.
  const tab = ([key, { label }]) =>
    el(
      "button",
      { "data-action": "list", value: key, "aria-pressed": String(key === list) },
      `${label} ${count(paging[key])}`,
    );
  const { columns, nobody } = LISTS[list];
  return [
    el(
      "div.heading",
      el("h2", "Clients"),
      el("div.tabs", Object.entries(LISTS).map(tab)),
      pager(paging.offset, paging[list]),
    ),
    paging[list] ? table(columns, stats[list]) : empty(nobody),
  ];
}

function table(columns, rows) {
  const head = el(
    "tr",
    columns.map(([heading, style]) => el(`th.${style}`, heading)),
  );
  const body = rows.map((client) =>
    el(
      "tr",
      columns.map(([, style, fill]) => el(`td.${style}`, fill(client))),
    ),
  );
  return el("div.card.scroller", el("table", el("thead", head), el("tbody", body)));
}

function pager(offset, total) {
  if (total <= PAGE_SIZE) return null;
  const turn = (label, to) =>
    el("button", { "data-action": "offset", value: to, disabled: (to < 0 || to >= total) && "" }, label);
  const range = `${count(offset + 1)}–${count(Math.min(offset + PAGE_SIZE, total))} of ${count(total)}`;
  return el("div.pager", range, turn("Previous", offset - PAGE_SIZE), turn("Next", offset + PAGE_SIZE));
}

function subscription([title, loaded]) {
  const state = loaded.version ? `v${loaded.version}` : "none yet";
  return el(
    "div.subscription",
    name("span", title),
    el("span", state),
    loaded.lag > 0 && el("span.muted", `lag ${lag(loaded)}`),
  );
}

function why(reason) {
  const [tone, meaning] = REASONS[reason] ?? ["plain"];
  return [el(`span.tag.${tone}`, reason), el("span.muted.wide", meaning)];
}

const moving = (amount, format) => (amount ? format(amount) : el("span.muted", "–"));

const ago = (seconds) => (seconds < 1 ? "just now" : `${duration(Math.round(seconds))} ago`);
