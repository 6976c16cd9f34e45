// What is wrong, in the broker's own sentences, and what else must be known before "nothing is wrong" can be believed.

import { el } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { isLive } from "./header.js";
import { estimate } from "./lanes.js";
import { byName, fold, gauge, name, namespaceButton } from "./parts.js";
import { unreportedLoss } from "./restart.js";

const CRITICAL = new Set(["journal_failing", "data_lost", "memory_full", "quota_full", "upstream_unreachable"]);
const MOST_CARDS = 4;
const MOST_LINKS = 6;

export const toneOf = (code) => (CRITICAL.has(code) ? "critical" : "warning");

export const titleOf = (code) => code.replace(/_(?!size)/g, " ").replace(/^./, (first) => first.toUpperCase());

/** `stats` are of the chosen namespace, and `whole` of all. */
export function diagnosis(stats, whole, lately, choice) {
  const located = Object.keys(stats.namespaces).length > 1;
  const link = ({ namespace }) => located && namespace && namespaceButton(namespace);
  const all = [...stats.diagnosis.map((finding) => () => card(finding, link(finding))), ...warmUps(stats, located)];
  const [shown, more] = fold(all, all.slice(0, MOST_CARDS), "findings", choice);
  const loss = unreportedLoss(stats, lately);
  const cards = [
    loss && card(loss, el("button.chip", { "data-action": "dismiss" }, "Dismiss")),
    ...shown.map((make) => make()),
    more,
    choice.namespace !== null && elsewhere(whole, choice.namespace),
  ].filter(Boolean);
  return cards.length > 0 ? cards : calm(stats.broker, lately);
}

const notice = (style, title, ...body) => el(`div.finding.${style}`, el("h3", title), el("div", body));

const card = ({ code, message }, button) => notice(toneOf(code), [titleOf(code), button], el("p", message));

/** Makers of a card for each table whose learner waits for `min_size`, unless a finding is about that table. */
function warmUps({ namespaces, diagnosis }, located) {
  const isNamed = (namespace, title) =>
    diagnosis.some((each) => each.namespace === namespace && each.kind === "replay" && each.name === title);
  return Object.entries(namespaces).flatMap(([namespace, { replay }]) =>
    Object.entries(replay)
      .filter(([title, table]) => isAwaited(table) && !isNamed(namespace, title))
      .map(([title, table]) => () => warmUp(title, table, located && namespace)),
  );
}

const isAwaited = ({ inserts, min_size, blocked: { read } }) => inserts < min_size && read.waiting + read.stalled > 0;

const warmUp = (title, table, namespace) =>
  notice(
    "in",
    ["Warming up", namespace && namespaceButton(namespace)],
    el(
      "p",
      "A learner waits for table ",
      name("strong", title),
      `, which has ${count(table.inserts)} of min_size ${count(table.min_size)}: `,
      estimate(table) ? `ready in ${estimate(table)}.` : lastInsert(table.blocked.write),
    ),
    gauge(table.inserts, table.min_size, "Progress towards min_size"),
  );

const lastInsert = ({ idle }) =>
  idle === null ? "nothing is being inserted." : `the last insert was ${duration(Math.ceil(idle))} ago.`;

function elsewhere({ diagnosis }, chosen) {
  const others = [...new Set(diagnosis.map(({ namespace }) => namespace))].filter((each) => each && each !== chosen);
  if (others.length === 0) return null;
  return notice(
    "plain",
    others.length === 1 ? "Another namespace has a problem" : `${count(others.length)} other namespaces have problems`,
    el(
      "p.chips",
      others.sort(byName).slice(0, MOST_LINKS).map(namespaceButton),
      others.length > MOST_LINKS && `and ${count(others.length - MOST_LINKS)} more`,
    ),
  );
}

function calm(broker, { findings, now }) {
  const say = (tone, title, note) => notice(`calm.${tone}`, title, el("p", note));
  if (broker.upstream) return say("in", "This is a relay", "The run and its diagnosis are on its broker's page.");
  if (!isLive()) return say("plain", "Not known now", "There was no finding when the broker last answered.");
  const ended = findings.filter((finding) => finding.ended);
  if (ended.length === 0) return say("good", "Nothing is wrong", "If the run stalls, the reason appears here.");
  const since = duration(Math.ceil(now - Math.max(...ended.map((finding) => finding.ended))));
  const note = `The last hour had ${plural(ended.length, "problem")}, until ${since} ago. See below the charts.`;
  return say("good", "Nothing is wrong now", note);
}
