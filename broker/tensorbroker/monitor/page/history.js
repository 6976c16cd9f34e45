// This tab's copy of the broker's history, for one namespace or for all. It outlives a restart of the broker.

const KEPT_SECONDS = 3600;
const LONGEST_STEP = 45; // Moments that are more seconds apart than this have a gap between them.

export class History {
  #namespace;
  #started;
  #now = 0;
  #moments = []; // Each has its `time` and its figures, by their columns' names. One with no figures is a gap.
  #findings = [];

  /** The time after which the broker has more to tell. */
  knownUntil(namespace) {
    return (namespace === this.#namespace && this.#moments.at(-1)?.time) || 0;
  }

  /** Takes an answer of `/history`. */
  add(namespace, { started, now, columns, moments, findings }) {
    if (namespace !== this.#namespace || now < this.knownUntil(namespace)) [this.#moments, this.#findings] = [[], []];
    if (started !== this.#started) this.#interrupt();
    [this.#namespace, this.#started, this.#now] = [namespace, started, now];
    for (const row of moments) {
      const moment = Object.fromEntries(columns.map((column, index) => [column, row[index]]));
      if (moment.time - this.#moments.at(-1)?.time > LONGEST_STEP) this.#leaveGap();
      this.#moments.push(moment);
    }
    this.#moments = this.#moments.filter(({ time }) => time > now - KEPT_SECONDS);
    this.#findings = [...this.#findings.filter(({ ended }) => ended > now - KEPT_SECONDS), ...findings];
  }

  /** The moments of so many minutes, and the findings of the hour. There are none of another namespace. */
  of(namespace, minutes) {
    const now = this.#now;
    if (namespace !== this.#namespace) return { now, moments: [], findings: [] };
    return { now, moments: this.#moments.filter(({ time }) => time > now - 60 * minutes), findings: this.#findings };
  }

  /** What was wrong with the last broker ended with it. */
  #interrupt() {
    const last = this.#moments.at(-1);
    if (!last) return;
    this.#findings = this.#findings.map((finding) => ({ ...finding, ended: finding.ended ?? last.time }));
    this.#leaveGap();
  }

  #leaveGap() {
    this.#moments.push({ time: this.#moments.at(-1).time + 0.001 });
  }
}
