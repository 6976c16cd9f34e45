// Polls the broker, and redraws every section from what it says and from what the reader has chosen.

import { Charts } from "./charts.js";
import { PAGE_SIZE, clients } from "./clients.js";
import { diagnosis } from "./diagnosis.js";
import { byId, patch } from "./dom.js";
import { flow } from "./flow.js";
import { showLive, showLocked, showOutage } from "./header.js";
import { History } from "./history.js";
import { limits } from "./limits.js";
import { showChooser } from "./namespaces.js";
import { Locked, fetchStats, rememberToken, takeTokenFromAddress } from "./source.js";

const choice = {
  namespace: new URLSearchParams(location.search).get("namespace") || null,
  list: "clients", // or "departed"
  offset: 0,
  unfolded: new Set(),
};
const history = new History();
const charts = new Charts(byId("charts"));
let timer;
let latestPoll = 0;

async function poll() {
  clearTimeout(timer);
  const [thisPoll, started] = [++latestPoll, performance.now()];
  const { stats, error } = await fetchBoth().then(
    (stats) => ({ stats }),
    (error) => ({ error }),
  );
  if (thisPoll !== latestPoll) return; // The reader has chosen something else meanwhile.
  if (error) {
    history.interrupt();
    if (error instanceof Locked) return showLocked(error.refused);
    timer = setTimeout(poll, 1000);
    return showOutage(error.message);
  }
  const [whole, chosen] = stats;
  const lastPage = PAGE_SIZE * Math.max(0, Math.ceil(chosen.paging[choice.list] / PAGE_SIZE) - 1);
  if (choice.offset > lastPage) return act("offset", lastPage);
  // The stats of thousands of tables take the broker's time, so they are asked for less often.
  timer = setTimeout(poll, Math.min(10_000, Math.max(1000, 5 * (performance.now() - started))));
  history.record(whole);
  draw(whole, chosen);
}

/** The whole broker, for the history and the list of namespaces, and the part of it that the reader has chosen. */
async function fetchBoth() {
  const { namespace, offset } = choice;
  const page = { offset, limit: PAGE_SIZE };
  if (namespace !== null) return Promise.all([fetchStats({ limit: 0 }), fetchStats({ namespace, ...page })]);
  const whole = await fetchStats(page);
  return [whole, whole];
}

function draw(whole, chosen) {
  showLive(whole);
  showChooser(whole, choice);
  patch(byId("diagnosis"), diagnosis(chosen, choice));
  patch(byId("flow"), flow(chosen, choice));
  patch(byId("limits"), limits(chosen));
  patch(byId("clients"), clients(chosen, choice));
  charts.draw(history, choice.namespace);
}

const ACTIONS = {
  namespace(encoded) {
    Object.assign(choice, { namespace: decodeURIComponent(encoded) || null, offset: 0 });
    window.history.replaceState(null, "", encoded ? `?namespace=${encoded}` : location.pathname);
  },
  list: (list) => Object.assign(choice, { list, offset: 0 }),
  offset: (offset) => (choice.offset = Number(offset)),
  fold: (key) => choice.unfolded.delete(key) || choice.unfolded.add(key),
  token: rememberToken,
};

function act(action, value) {
  ACTIONS[action](value);
  poll();
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-action]");
  if (button) act(button.dataset.action, button.value);
});
byId("namespace").addEventListener("change", ({ target }) => act("namespace", target.value));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  act("token", byId("token").value);
  event.target.reset();
});
window.addEventListener("hashchange", () => takeTokenFromAddress() && poll());

takeTokenFromAddress();
poll();
