// Whether the figures are live: the header, the tab's title, the notice of an outage, and the form for a token.

import { byId, el, patch } from "./dom.js";
import { duration, plural } from "./format.js";

let lastAnswer = null;

export const isLive = () => document.body.dataset.state === "live";

export function showLive({ broker, diagnosis }) {
  lastAnswer = Date.now();
  enter("live", "Live", diagnosis.length > 0 && plural(diagnosis.length, "problem"));
  const facts = [
    broker.upstream && "relay",
    broker.address,
    broker.version && `version ${broker.version}`,
    broker.pid && `pid ${broker.pid}`,
    `up ${duration(broker.uptime)}`,
  ];
  patch(
    byId("about"),
    facts.filter(Boolean).map((fact, index) => [index > 0 && " · ", el("span", fact)]),
  );
}

export function showOutage(reason) {
  enter("gone", "Broker gone", "Broker gone");
  patch(
    byId("outage"),
    el("strong", "The broker does not answer: "),
    `${reason}. `,
    lastAnswer && `The figures are ${duration(Math.round((Date.now() - lastAnswer) / 1000))} old. `,
    "This page carries on by itself when the broker is back.",
  );
}

export function showLocked(refused) {
  const wasLocked = document.body.dataset.state === "locked";
  lastAnswer = null; // The figures stay hidden, even if the broker goes away next.
  enter("locked", "Locked");
  patch(byId("about"));
  byId("refusal").hidden = !refused;
  if (!wasLocked) byId("token").focus();
}

function enter(state, label, news) {
  document.body.dataset.state = state;
  document.title = news ? `${news} · tensorbroker` : "tensorbroker";
  patch(byId("state"), label);
  byId("outage").hidden = state !== "gone";
  byId("login").hidden = state !== "locked";
  document.querySelector("main").hidden = lastAnswer === null;
}
