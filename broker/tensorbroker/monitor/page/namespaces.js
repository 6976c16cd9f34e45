// Choosing a namespace: from a list, or from tiles when there are too many to draw each one's flow.

import { byId, el, patch } from "./dom.js";
import { plural, rate } from "./format.js";
import { byName, fold, name } from "./parts.js";
import { totalsOf } from "./totals.js";

export function showChooser({ namespaces }, choice) {
  const names = [...new Set([...Object.keys(namespaces), choice.namespace])].filter(Boolean).sort(byName);
  const option = (label, value) => el("option", { value: encodeURIComponent(value) }, label);
  patch(
    byId("namespace"),
    option(`All ${names.length}`, ""),
    names.map((each) => option(each, each)),
  );
  const chosen = encodeURIComponent(choice.namespace ?? "");
  if (byId("namespace").value !== chosen) byId("namespace").value = chosen;
  byId("chooser").hidden = names.length < 2 && choice.namespace === null;
}

/** Namespaces with a problem come first, then those that have clients. */
export function tiles({ namespaces, diagnosis }, choice) {
  const problems = new Map();
  for (const { namespace } of diagnosis) problems.set(namespace, (problems.get(namespace) ?? 0) + 1);
  const rank = ([title, { clients }]) => (problems.has(title) ? 0 : clients ? 1 : 2);
  const entries = Object.entries(namespaces).sort((a, b) => rank(a) - rank(b) || byName(a[0], b[0]));
  const [shown, more] = fold(entries, entries.slice(0, 12), "namespaces", choice);
  return [
    el(
      "div.tiles",
      shown.map(([title, namespace]) => tile(title, namespace, problems.get(title))),
    ),
    more,
  ];
}

function tile(title, namespace, problems) {
  const { inRate, outRate } = totalsOf(namespace);
  return el(
    "button.card.tile",
    { "data-action": "namespace", value: encodeURIComponent(title) },
    el(
      "span.title",
      name("strong", title),
      problems && el("span.tag.warning", plural(problems, "problem")),
      namespace.finished && el("span.tag.plain", "finished"),
    ),
    el(
      "span.legend",
      el("span.in", "in ", el("strong", rate(inRate))),
      el("span.out", "out ", el("strong", rate(outRate))),
      plural(namespace.clients, "client"),
    ),
  );
}
