// Small parts that several sections use.

import { el } from "./dom.js";
import { count } from "./format.js";

/** A user's name for something. It is wrapped and never cut, since two names may differ anywhere. */
export const name = (tag, text) => el(`${tag}.name`, el("bdi", text));

export const namespaceButton = (namespace) =>
  el("button.chip", { "data-action": "namespace", value: encodeURIComponent(namespace) }, name("span", namespace));

export const tab = (action, value, pressed, label) =>
  el("button", { "data-action": action, value, "aria-pressed": String(pressed) }, label);

export const gauge = (used, limit, label) => el("progress", { value: used, max: limit, "aria-label": label });

export const toneOfShare = (share) => (share >= 0.95 ? "critical" : share >= 0.8 ? "warning" : "in");

export const empty = (title, hint) => el("p.card.empty", el("strong", title), hint);

/** What to show, a `few` of the items until the reader asks for `all`, and the button that asks. */
export function fold(all, few, key, choice) {
  if (all.length === few.length) return [all, null];
  const unfolded = choice.unfolded.has(key);
  const label = unfolded ? "Show fewer" : `Show ${count(all.length - few.length)} more`;
  return [unfolded ? all : few, el("p.more", el("button", { "data-action": "fold", value: key }, label))];
}

export const byName = new Intl.Collator("en", { numeric: true }).compare;
