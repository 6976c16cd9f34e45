// The flow: from actors through tables and queues to learners, and back through weights.

import { el } from "./dom.js";
import { byteRate, count, duration, percent, rate } from "./format.js";
import { DESCRIBE, describeMissing } from "./lanes.js";
import { areTilesHeld, tiles, usage } from "./namespaces.js";
import { byName, fold, gauge, name } from "./parts.js";
import { welcome } from "./welcome.js";

const MOST_FLOWS = 3;
const MOST_OF_A_KIND = 4;

export function flow(stats, choice) {
  if (stats.broker.upstream) return relayFlow(stats.broker);
  const entries = Object.entries(stats.namespaces).sort(([a], [b]) => byName(a, b));
  if (entries.length > MOST_FLOWS || (choice.namespace === null && areTilesHeld())) return tiles(stats, choice);
  if (entries.length === 0) return welcome(stats.broker, choice.namespace);
  return entries.map(([title, namespace]) =>
    el(
      "div.namespace",
      el(
        "div.heading",
        "Namespace",
        name("h3", title),
        namespace.finished && el("span.tag.plain", "finished"),
        usage(namespace),
      ),
      namespaceFlow(title, namespace, stats.diagnosis, choice) ?? welcome(stats.broker, title),
    ),
  );
}

function namespaceFlow(title, namespace, diagnosis, choice) {
  const findings = diagnosis.filter((finding) => finding.namespace === title);
  const missing = namespace.missing.map((each) => ({ title: each.name, flagged: true, ...describeMissing(each) }));
  const kinds = [missing, ...Object.keys(DESCRIBE).map((kind) => resourcesOf(namespace, kind, findings))];
  // Each kind is cut by itself, so that many tables do not hide the weights.
  const few = kinds.flatMap((kind) => kind.slice(0, MOST_OF_A_KIND));
  const [shown, more] = fold(kinds.flat(), few, `flow of ${encodeURIComponent(title)}`, choice);
  if (shown.length === 0) return null;
  const actors = side("Actors", `${count(namespace.producers)} writing`);
  const learners = side("Learners", `${count(namespace.consumers)} reading`);
  const [piped, stores] = [
    shown.filter((each) => each.label !== "store"),
    shown.filter((each) => each.label === "store"),
  ];
  const shelf = stores.length > 0 && el("div.lane", el("div.stores", stores.map(card)));
  return [el("div.flow", actors, el("div.lanes", piped.map(lane), shelf), learners), more];
}

/** The resources of one kind, by name, but first those that the diagnosis names. */
function resourcesOf(namespace, kind, findings) {
  const flagged = new Set(findings.filter((finding) => finding.kind === kind).map((finding) => finding.name));
  return Object.entries(namespace[kind])
    .map(([title, figures]) => ({ title, flagged: flagged.has(title), ...DESCRIBE[kind](figures) }))
    .sort((a, b) => b.flagged - a.flagged || byName(a.title, b.title));
}

function relayFlow(broker) {
  const { bytes_in_rate: speed } = broker;
  const relay = {
    label: "relay",
    tone: "weights",
    title: `to ${broker.upstream}`,
    facts: { "passes on": "its clients' requests, and one copy of the weights for them all" },
    left: { tone: "in", rate: speed, text: byteRate(speed), what: "from clients" },
    right: { tone: "in", rate: speed, text: "\u00a0", what: "to the broker" },
  };
  const clients = side("Clients", `${count(broker.clients)} connected`);
  return el("div.flow", clients, el("div.lanes", lane(relay)), side("Broker", "upstream"));
}

const side = (title, note) => el("div.card.side", el("div", el("h3", title), el("p", note)));

function lane(resource) {
  const { left, right, back } = resource;
  return el(
    back ? "div.lane.back" : "div.lane",
    left && pipe("left", left),
    card(resource),
    right && pipe("right", right),
  );
}

function card({ title, label, tone, flagged, amount, full, facts }) {
  const known = Object.entries(facts).filter(([, value]) => value);
  return el(
    flagged ? "article.card.resource.flagged" : "article.card.resource",
    el("div.title", el(`span.tag.${tone}`, label), name("h3", title), el("span.amount", amount)),
    full !== undefined && el(`div.${tone}`, gauge(full, 1, "How full it is")),
    el(
      "dl",
      known.map(([term, value]) => el("div", el("dt", term), el("dd", value))),
    ),
  );
}

function pipe(place, { tone, rate: speed, text = rate(speed), what, blocked }) {
  const stalled = blocked?.stalled >= 2;
  const waits = blocked?.share >= 0.05 && `waits ${percent(blocked.share)}`;
  const note = stalled ? `waiting for ${duration(blocked.stalled)}` : waits;
  return el(
    `div.pipe.${place}.${stalled ? "warning" : tone}${stalled || !speed ? ".idle" : ""}`,
    el("strong", text),
    el("span.arrow"),
    el("small", what, note && el("span", note)),
  );
}
