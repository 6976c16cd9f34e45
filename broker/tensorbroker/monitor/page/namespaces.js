// Choosing a namespace: from a list, or from tiles when there are too many to draw each one's flow.

import { SteadyList } from "./attention.js";
import { byId, el, patch } from "./dom.js";
import { bytes, plural, rate } from "./format.js";
import { byName, fold, gauge, name, toneOfShare } from "./parts.js";

const MOST_TILES = 12;

const options = new SteadyList();
const order = new SteadyList();
let wasUnfolded = false;

export function showChooser({ namespaces }, choice) {
  const [chooser, known] = [byId("namespace"), Object.keys(namespaces)];
  const names = [...new Set([...known, choice.namespace])].filter(Boolean).sort(byName);
  const option = (label, value) => el("option", { value: encodeURIComponent(value) }, label);
  patch(
    chooser,
    option(`All ${known.length}`, ""),
    options.update(names, chooser === document.activeElement).map((each) => option(each, each)),
  );
  const chosen = encodeURIComponent(choice.namespace ?? "");
  if (chooser.value !== chosen) chooser.value = chosen;
  byId("chooser").hidden = chooser.length <= 2 && choice.namespace === null && chooser !== document.activeElement;
}

/** Whether the reader may be about to choose a tile. */
export const areTilesHeld = () => document.querySelector(".tiles:is(:hover, :focus-within)") !== null;

/** Tiles are in the order of their names. The few shown at first are those with a problem, or else with clients. */
export function tiles({ namespaces, diagnosis }, choice) {
  const problems = new Map();
  for (const { namespace } of diagnosis) problems.set(namespace, (problems.get(namespace) ?? 0) + 1);
  const rank = (title) => (problems.has(title) ? 0 : namespaces[title].clients ? 1 : 2);
  const titles = Object.keys(namespaces).sort(byName);
  const few = titles.toSorted((a, b) => rank(a) - rank(b)).slice(0, MOST_TILES);
  const [wanted, more] = fold(titles, few.sort(byName), "namespaces", choice);
  const unfolded = choice.unfolded.has("namespaces");
  const shown = order.update(wanted, areTilesHeld() && unfolded === wasUnfolded);
  wasUnfolded = unfolded;
  const held = (title) => Object.hasOwn(namespaces, title) && namespaces[title];
  return [
    el(
      "div.tiles",
      shown.map((title) => tile(title, held(title), problems.get(title))),
    ),
    more,
  ];
}

/** A namespace's total, beside its quota if it has one. */
export function usage({ bytes: used, quota }) {
  if (!quota) return el("span.usage", bytes(used));
  const text = `${bytes(used)} of quota ${bytes(quota)}`;
  return el(`span.usage.${toneOfShare(used / quota)}`, text, gauge(used, quota, "Share of the quota"));
}

/** Its height follows its name alone, so that a change of figures moves no other tile. */
function tile(title, namespace, problems) {
  const total = (kind, key) => Object.values(namespace[kind]).reduce((sum, each) => sum + each[key], 0);
  const figures = namespace && [
    el("span.in", "in ", el("strong", rate(total("replay", "insert_rate") + total("queue", "put_rate")))),
    el("span.out", "out ", el("strong", rate(total("replay", "sample_rate") + total("queue", "ack_rate")))),
    plural(namespace.clients, "client"),
  ];
  return el(
    problems ? "button.card.tile.flagged" : "button.card.tile",
    { "data-action": "namespace", value: encodeURIComponent(title) },
    name("strong", title),
    el("span.legend", figures || "It is gone."),
    el(
      "span.status",
      problems && el("span.tag.warning", plural(problems, "problem")),
      namespace.finished && el("span.tag.plain", "finished"),
      namespace && usage(namespace),
    ),
  );
}
