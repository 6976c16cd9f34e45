// The last minutes, as this tab has seen them. The broker keeps no history.

import { combine, totalsOf } from "./totals.js";

const KEPT_SECONDS = 600;

export class History {
  /** Each moment has its `time`, the `broker`, and `totals` by namespace, with the whole broker's under `null`. */
  moments = [];

  record({ broker, namespaces }) {
    if (broker.uptime < this.moments.at(-1)?.broker.uptime) this.interrupt();
    const totals = new Map(Object.entries(namespaces).map(([name, namespace]) => [name, totalsOf(namespace)]));
    if (!broker.upstream) totals.set(null, combine([...totals.values()]));
    this.#add(broker, totals);
  }

  /** Leaves a gap in every line. */
  interrupt() {
    this.#add({}, new Map());
  }

  #add(broker, totals) {
    const time = Date.now() / 1000;
    this.moments = this.moments.filter((moment) => time - KEPT_SECONDS < moment.time && moment.time <= time);
    this.moments.push({ time, broker, totals });
  }
}
