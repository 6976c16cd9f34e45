// Polls the broker, and redraws every section from what it says and from what the reader has chosen.

import { holdHeight, keepingFocus } from "./attention.js";
import { Charts } from "./charts.js";
import { changeChoice, queryOf, readChoice } from "./choice.js";
import { PAGE_SIZE, showClients } from "./clients.js";
import { diagnosis } from "./diagnosis.js";
import { byId, patch } from "./dom.js";
import { flow } from "./flow.js";
import { isLive, showLive, showLocked, showOutage } from "./header.js";
import { History } from "./history.js";
import { limits } from "./limits.js";
import { areTilesHeld, showChooser } from "./namespaces.js";
import { past, spans } from "./past.js";
import { dismissRestart, noteRun } from "./restart.js";
import { Locked, fetchJson, rememberToken, takeTokenFromAddress } from "./source.js";

const history = new History();
const charts = new Charts(byId("charts"));
const unfolded = new Set();
let answer = null; // This is the latest that `fetchAll` gave.
let timer;
let latestPoll = 0;

async function poll() {
  clearTimeout(timer);
  const [thisPoll, started, choice] = [++latestPoll, performance.now(), readChoice()];
  const { error, ...fetched } = await fetchAll(queryOf(choice)).catch((error) => ({ error }));
  if (thisPoll !== latestPoll) return; // The reader has chosen something else meanwhile.
  if (error) {
    timer = setTimeout(poll, 1000);
    if (error instanceof Locked) showLocked(error.refused);
    else showOutage(error.message);
    return draw();
  }
  const lastPage = Math.max(1, Math.ceil(fetched.chosen.paging[choice.list] / PAGE_SIZE));
  if (choice.page > lastPage) {
    changeChoice({ page: lastPage }, { replace: true });
    return poll();
  }
  // The stats of thousands of tables take the broker's time, so they are asked for less often.
  timer = setTimeout(poll, Math.min(10_000, Math.max(1000, 5 * (performance.now() - started))));
  answer = fetched;
  history.add(choice.namespace, fetched.lately);
  noteRun(fetched.lately.started, fetched.whole.broker);
  showLive(fetched.whole);
  draw();
}

/** The whole broker, the part of it that the reader has chosen, and what the history has gained. */
async function fetchAll(query) {
  const { namespace } = query;
  const queries = namespace === null ? [query] : [{ limit: 0 }, query];
  const [whole, chosen = whole] = await Promise.all(queries.map((each) => fetchJson("stats", each)));
  const lately = await fetchJson("history", { namespace, since: history.knownUntil(namespace) });
  return { query, whole, chosen, lately };
}

/** An answer may be older than the choice. Nothing is drawn from it that was asked about another namespace. */
function draw() {
  if (answer === null) return;
  const choice = { ...readChoice(), unfolded };
  const { query, whole, chosen } = answer;
  const fits = query.namespace === choice.namespace;
  const stats = fits ? chosen : narrow(whole, choice.namespace);
  // While the broker answers, the rows stay until their successors come, so that the table does not flicker.
  const listed = fits && (isLive() || JSON.stringify(query) === JSON.stringify(queryOf(choice)));
  const lately = history.of(choice.namespace, choice.minutes);
  keepingFocus(byId("namespace"), () => {
    holdHeight(byId("diagnosis"), areTilesHeld());
    showChooser(whole, choice);
    patch(byId("diagnosis"), diagnosis(stats, whole, lately, choice));
    patch(byId("flow"), flow(stats, choice));
    patch(byId("spans"), spans(choice));
    patch(byId("past"), past(stats, lately, choice));
    patch(byId("limits"), limits(stats));
    showClients(stats, listed, choice);
  });
  charts.draw(lately);
}

function narrow(whole, namespace) {
  if (namespace === null) return whole;
  return {
    ...whole,
    diagnosis: whole.diagnosis.filter((finding) => [null, namespace].includes(finding.namespace)),
    namespaces: Object.fromEntries(Object.entries(whole.namespaces).filter(([name]) => name === namespace)),
  };
}

const ACTIONS = {
  namespace: (encoded) => changeChoice({ namespace: decodeURIComponent(encoded) || null, page: 1 }),
  list: (list) => changeChoice({ list, page: 1, sort: "" }),
  turn: (step) => changeChoice({ page: readChoice().page + Number(step) }),
  sort: (sort) => changeChoice({ sort: readChoice().sort === sort ? reversed(sort) : sort, page: 1 }),
  search: (search) => changeChoice({ search, page: 1 }, { replace: readChoice().search !== "" }),
  minutes: (minutes) => changeChoice({ minutes: Number(minutes) }),
  fold: (key) => unfolded.delete(key) || unfolded.add(key),
  dismiss: dismissRestart,
  token: rememberToken,
};

const reversed = (sort) => (sort.startsWith("-") ? sort.slice(1) : `-${sort}`);

function act(action, value) {
  ACTIONS[action](value);
  refresh();
}

/** Waits a moment before it asks, so that a word typed or a list stepped through costs the broker one snapshot. */
function refresh() {
  draw();
  latestPoll++;
  clearTimeout(timer);
  timer = setTimeout(poll, 120);
}

document.addEventListener("click", ({ target }) => {
  const button = target.closest("button[data-action]:not([aria-disabled])");
  if (button) act(button.dataset.action, button.value);
});
byId("namespace").addEventListener("change", ({ target }) => act("namespace", target.value));
byId("search").addEventListener("input", ({ target }) => act("search", target.value));
byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  act("token", byId("token").value);
  event.target.reset();
});
window.addEventListener("popstate", refresh);
window.addEventListener("hashchange", () => takeTokenFromAddress() && poll());

takeTokenFromAddress();
poll();
