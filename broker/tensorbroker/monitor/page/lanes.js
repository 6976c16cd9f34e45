// What the flow says of each kind of resource: its card, and the pipes on the actors' side and on the learners'.

import { bytes, count, duration, number, plural, rate } from "./format.js";

const of = (used, limit, format) => (limit ? `${format(used)} of ${format(limit)}` : format(used));

const by = (what, clients) => (clients ? `${what} by ${plural(clients, "client")}` : what);

/** How full a resource is, by whichever of its two limits is nearer. */
const fullness = ({ size, capacity, max_bytes }, used) =>
  Math.max(capacity ? size / capacity : 0, max_bytes ? used / max_bytes : 0);

const replay = (table) => ({
  label: "table",
  tone: "in",
  amount: `${of(table.size, table.capacity, count)} ${table.windows ? "steps" : "items"}`,
  full: fullness(table, table.stored_bytes),
  left: { tone: "in", rate: table.insert_rate, what: by("inserts", table.writers), blocked: table.blocked.write },
  right: { tone: "out", rate: table.sample_rate, what: by("samples", table.readers), blocked: table.blocked.read },
  facts: {
    min_size: table.inserts < table.min_size && of(table.inserts, table.min_size, count),
    "ready in": estimate(table),
    windows: table.windows && `${count(table.windows.count)}, each of ${plural(table.windows.length, "step")}`,
    data: of(table.stored_bytes, table.max_bytes, bytes),
    compressed: table.compression_ratio > 1.05 && `${number(table.compression_ratio)}×`,
    "replay ratio": of(table.replay_ratio, table.samples_per_insert, number),
    "mean age": table.size > 0 && duration(table.mean_age),
    priorities: table.priorities && `${number(table.priorities.min)} to ${number(table.priorities.max)}`,
  },
});

const queue = (queue) => ({
  label: "queue",
  tone: "out",
  amount: `${of(queue.size, queue.capacity, count)} items`,
  full: fullness(queue, queue.payload_bytes),
  left: { tone: "in", rate: queue.put_rate, what: by("puts", queue.writers), blocked: queue.blocked.write },
  right: { tone: "out", rate: queue.ack_rate, what: by("acks", queue.readers), blocked: queue.blocked.read },
  facts: {
    data: of(queue.payload_bytes, queue.max_bytes, bytes),
    leased: count(queue.leased),
    redelivered: count(queue.redeliveries),
    dropped: drops(queue.dropped),
  },
});

const weights = (weights) => ({
  label: "weights",
  tone: "weights",
  back: true,
  amount: weights.version ? `version ${count(weights.version)}` : "not published yet",
  left: {
    tone: "weights",
    rate: weights.subscribers && weights.publish_rate,
    text: count(weights.subscribers),
    what: weights.subscribers === 1 ? "subscriber" : "subscribers",
  },
  right: { tone: "weights", rate: weights.publish_rate, what: "publishes" },
  facts: {
    size: bytes(weights.bytes),
    published: weights.version > 0 && published(weights),
    "saved by deltas": weights.saved_bytes > 0 && bytes(weights.saved_bytes),
    "greatest lag": weights.subscribers > 0 && (weights.lag ? lag(weights) : "none"),
  },
});

const store = (store) => ({
  label: "store",
  tone: "plain",
  amount: plural(store.size, "key"),
  facts: {
    data: bytes(store.bytes),
    writes: rate(store.write_rate),
    reads: rate(store.read_rate),
    waiting: store.waiting > 0 && count(store.waiting),
  },
});

export const DESCRIBE = { replay, queue, weights, store };

/** A table or queue that requests wait for, and nobody has created. */
export const describeMissing = ({ kind, waiting, stalled }) => ({
  label: kind === "replay" ? "table" : kind,
  tone: "plain",
  amount: "not created",
  facts: { waiting: plural(waiting, "request"), for: duration(stalled) },
});

export const lag = ({ lag, lag_seconds }) => `${plural(lag, "version")}, ${duration(lag_seconds)}`;

/** How long a table needs to reach its `min_size`, if the broker can tell. */
export const estimate = ({ ready_in: seconds }) => Number.isFinite(seconds) && `about ${duration(Math.ceil(seconds))}`;

/** The journal does not keep the time of a version. */
const published = ({ version_age: age }) => (age === null ? "before the broker started" : `${duration(age)} ago`);

function drops(dropped) {
  const reasons = Object.entries(dropped).filter(([, amount]) => amount > 0);
  return reasons.map(([reason, amount]) => `${count(amount)} ${reason}`).join(", ") || "0";
}
