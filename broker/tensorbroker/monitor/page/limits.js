// Each of the broker's limits, beside its usage.

import { el } from "./dom.js";
import { bytes, count, percent } from "./format.js";
import { gauge, toneOfShare } from "./parts.js";

export function limits({ broker }) {
  const { journal } = broker;
  const known = [
    ["Memory", broker.bytes, broker.max_memory, bytes],
    ["Writes that wait", broker.waiting_bytes, broker.max_waiting_bytes, bytes],
    ["Clients", broker.clients, broker.max_clients, count],
    ["Resources", broker.resources, broker.max_resources, count],
    ["The loop's time", broker.loop?.busy, 1, percent],
    ["Journal", journal?.bytes, journal?.bytes + journal?.room_bytes, bytes],
  ].filter(([, used, limit]) => Number.isFinite(used) && limit > 0);
  return known.length > 0 && [el("div.heading", el("h2", "Limits")), el("div.card.limits", known.map(limit))];
}

function limit([title, used, most, format]) {
  return el(
    `div.${toneOfShare(used / most)}`,
    el("h3", title),
    el("p", el("strong", format(used)), ` of ${format(most)}`),
    gauge(used, most, title),
  );
}
