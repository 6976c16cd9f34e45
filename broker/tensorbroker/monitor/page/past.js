// What went wrong in the last hour, and how much of the hour the charts show.

import { titleOf, toneOf } from "./diagnosis.js";
import { el } from "./dom.js";
import { clock, count, duration } from "./format.js";
import { fold, name, tab } from "./parts.js";

export const spans = ({ minutes }) => [
  tab("minutes", 5, minutes === 5, "5 min"),
  tab("minutes", 60, minutes === 60, "1 hour"),
];

export function past({ broker, namespaces }, { moments, findings, now }, choice) {
  const troubles = troublesOf(findings);
  const [shown, more] = fold(troubles, troubles.slice(0, 5), "past", choice);
  const located = choice.namespace === null && new Set([...Object.keys(namespaces), ...where(findings)]).size > 1;
  const unkept = !broker.upstream && Object.hasOwn(namespaces, choice.namespace) && moments.at(-1)?.in_rate === null;
  const entries = shown.map((trouble) => entry(trouble, now, located));
  return [
    unkept && el("p.more", "The broker has too many namespaces in use to keep a history of this one."),
    shown.length > 0 && el("div.card.troubles", el("h3", "What went wrong in the last hour"), el("ol", entries)),
    more,
  ];
}

const where = (findings) => findings.map(({ namespace }) => namespace).filter(Boolean);

/** A finding that came and went is one trouble, told by its latest time. The latest to end is first. */
function troublesOf(findings) {
  const troubles = new Map();
  for (const finding of findings.toSorted((a, b) => a.began - b.began)) {
    const key = JSON.stringify([finding.code, finding.namespace, finding.kind, finding.name, !finding.ended]);
    const { times = 0, first = finding.began } = troubles.get(key) ?? {};
    troubles.set(key, { ...finding, times: times + 1, first });
  }
  return [...troubles.values()].sort((a, b) => !b.ended - !a.ended || b.ended - a.ended || b.began - a.began);
}

function entry({ code, message, namespace, began, ended, times, first }, now, located) {
  return el(
    "li",
    el(
      "p.when",
      el("strong", `${clock(began)} to ${ended ? clock(ended) : "now"}`),
      el("span", `for ${duration(Math.ceil((ended ?? now) - began))}`),
      times > 1 && el("span", `${count(times)} times since ${clock(first)}`),
    ),
    el(
      "div",
      el("p.chips", el(`span.tag.${toneOf(code)}`, titleOf(code)), located && namespace && name("span", namespace)),
      el("p", message),
    ),
  );
}
