// The clients, a page at a time: those that are connected, or those that left and why. The broker searches and sorts.

import { byId, el, patch } from "./dom.js";
import { byteRate, count, duration, rate } from "./format.js";
import { lag } from "./lanes.js";
import { empty, name, tab } from "./parts.js";

export const PAGE_SIZE = 20;

const REASONS = {
  closed: ["plain", "said goodbye"],
  crashed: ["critical", "an uncaught exception"],
  disconnected: ["warning", "killed, or stopped reading"],
  silent: ["warning", "frozen, or cut off"],
  revoked: ["critical", "its key was revoked"],
};

// A column is its heading, its class, the `sort` that a first click on it asks for, and how to fill a cell.
const NAME = ["Name", "who", "name", (client) => name("div", client.name)];
const WHERE = [
  ["Namespace", "text", "namespace", (client) => name("div", client.namespace)],
  ["Key", "text", "key", (client) => client.key && name("div", client.key)],
  ["Host", "text", "host", (client) => name("div", client.host)],
  ["Pid", "figure", "pid", (client) => client.pid],
];

const LISTS = {
  clients: {
    label: "Connected",
    nobody: "No client is connected",
    columns: [
      NAME,
      ...WHERE,
      ["Transport", "text", "transport", via],
      ["Items in", "figure", "-items_in_rate", (client) => moving(client.items_in_rate, rate)],
      ["Items out", "figure", "-items_out_rate", (client) => moving(client.items_out_rate, rate)],
      ["Traffic", "figure", "-traffic", (client) => moving(client.bytes_in_rate + client.bytes_out_rate, byteRate)],
      ["Waiting", "figure", "-waiting", (client) => moving(client.waiting, count)],
      ["Weights", "text", "weights", (client) => Object.entries(client.weights ?? {}).map(subscription)],
      ["Last heard", "figure", "-silent_seconds", (client) => ago(client.silent_seconds)],
    ],
  },
  departed: {
    label: "Left",
    nobody: "No client has left",
    columns: [
      NAME,
      ["Why", "why", "reason", why],
      ["Left", "figure", "-seconds_ago", (client) => ago(client.seconds_ago)],
      ...WHERE,
      ["Items in", "figure", "-items_in", (client) => moving(client.items_in, count)],
      ["Items out", "figure", "-items_out", (client) => moving(client.items_out, count)],
      ["Stayed", "figure", "-connected_seconds", (client) => duration(client.connected_seconds)],
    ],
  },
};

const unsigned = (sort) => sort?.replace(/^-/, "");

export const canSort = (list, sort) => LISTS[list].columns.some((column) => unsigned(column[2]) === unsigned(sort));

/** Unless they are `listed`, the clients in the stats are not the ones that the reader has chosen. */
export function showClients(stats, listed, { list, sort, search }) {
  const { broker, paging } = stats;
  const tabs = Object.entries(LISTS).map(([key, { label }]) =>
    tab("list", key, key === list, `${label} ${count(listed ? paging[key] : null)}`),
  );
  const columns = LISTS[list].columns.filter(([heading]) => heading !== "Key" || broker.needs_key);
  const nobody = listed ? (search ? "No client matches" : LISTS[list].nobody) : "Waiting for the broker to list them";
  byId("clients").hidden = Boolean(broker.upstream); // A relay's clients are listed by its broker.
  if (byId("search").value !== search) byId("search").value = search;
  patch(byId("lists"), tabs);
  patch(byId("pager"), listed && pager(paging.offset, paging[list]));
  patch(byId("rows"), listed && paging[list] ? table(columns, stats[list], sort) : empty(nobody));
}

function table(columns, rows, chosen) {
  const head = columns.map(([heading, style, sort]) => {
    const direction = unsigned(chosen) === unsigned(sort) && (chosen.startsWith("-") ? "descending" : "ascending");
    return el(`th.${style}`, { "aria-sort": direction }, el("button", { "data-action": "sort", value: sort }, heading));
  });
  const body = rows.map((client) =>
    el(
      "tr",
      columns.map(([, style, , fill]) => el(`td.${style}`, fill(client))),
    ),
  );
  return el("div.card.scroller", el("table", el("thead", el("tr", head)), el("tbody", body)));
}

/** A button that is `disabled` would drop the focus, so one that leads nowhere is only marked so. */
function pager(offset, total) {
  if (total <= PAGE_SIZE) return null;
  const last = Math.min(offset + PAGE_SIZE, total);
  const turn = (label, step, atEnd) =>
    el("button", { "data-action": "turn", value: step, "aria-disabled": atEnd && "true" }, label);
  const range = `${count(offset + 1)}–${count(last)} of ${count(total)}`;
  return [range, turn("Previous", -1, offset === 0), turn("Next", 1, last === total)];
}

function via({ relay, transport }) {
  return name("div", relay ? `relay on ${relay}` : transport);
}

function subscription([title, loaded]) {
  const state = loaded.version ? `v${loaded.version}` : "none yet";
  return el(
    "div.row",
    name("span", title),
    el("span", state),
    loaded.lag > 0 && el("span.muted", `lag ${lag(loaded)}`),
  );
}

function why({ reason, error }) {
  const [tone, meaning] = REASONS[reason] ?? ["plain"];
  return el("div.row", el(`span.tag.${tone}`, reason), error ? name("span", error) : el("span.muted", meaning));
}

const moving = (amount, format) => (amount ? format(amount) : el("span.muted", "–"));

const ago = (seconds) => (seconds < 1 ? "just now" : `${duration(Math.round(seconds))} ago`);
