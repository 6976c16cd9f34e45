// What an empty broker or namespace shows in place of a flow: where the broker is, and the lines that connect to it.

import { el } from "./dom.js";

export function welcome({ address, needs_key: needsKey }, namespace) {
  const given = [namespace && `namespace=${JSON.stringify(namespace)}`, needsKey && 'key="client.key"'];
  const flags = [namespace && ` --namespace ${shellWord(namespace)}`, needsKey && " --key client.key"];
  const worker = (role) =>
    `tensorbroker ${role} apex --env CartPole-v1 --connect ${shellWord(address)}${flags.filter(Boolean).join("")}`;
  const isLocal = /^tcp:\/\/(127\.|\[::1\])/.test(address);
  return el(
    "div.card.welcome",
    el("h3", "Nothing here yet"),
    el(
      "p",
      "The broker listens at ",
      el("strong", address),
      isLocal ? ", for clients on its own host only. " : ". ",
      "Tables, queues, stores and weights appear as clients open them.",
    ),
    lines(
      "From Python",
      "import tensorbroker as tb",
      `client = tb.connect(${[JSON.stringify(address), ...given].filter(Boolean).join(", ")})`,
      'client.store()["hello"] = "world"',
    ),
    lines("Or train an agent, from two shells", worker("learner"), worker("actor")),
  );
}

function lines(title, ...code) {
  const block = code.map((line) => el("div", line));
  return el("div", el("p", title), el("code", block));
}

/** A link may name any namespace, and the reader may paste this line into a shell. */
const shellWord = (text) => (/^[\w.:/-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);
