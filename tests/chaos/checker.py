"""Judges the history, and what audits find in the broker. It does no I/O.

An event is late if its call began before the latest reset or restore. A late write may be there or not, but never
twice, and a late read may show either side.
"""

import copy
from collections import Counter, defaultdict
from typing import NamedTuple

from tests.chaos.items import TABLES, counter, describe, number_of, writer_of

LOST, TWICE, TORN, BACKWARDS = "lost", "applied twice", "torn", "went backwards"
UNDELIVERED, FAILED, STUCK = "never delivered", "failed", "stuck"
OUTLIVED, STALE = "outlived a reset", "stale"


class _Call(NamedTuple):
    era: int
    process: int
    activity: str


class _Known:
    """What the brokers' data must be like. A copy of their folders goes with a copy of this."""

    def __init__(self):
        self.sums = Counter()  # These are the counters, as last acknowledged.
        self.doubts = Counter()  # So many more adds to each may have been applied.
        self.versions = {}  # the highest of each weights that was acknowledged or loaded
        self.unseen_rows = defaultdict(set)  # acknowledged, and not yet found by an audit
        self.tags = defaultdict(dict)  # for each resource, what was found under an id or a version
        self.ids = defaultdict(dict)  # and the reverse
        self.ends = Counter()
        self.put, self.last_asked, self.first_done = set(), {}, {}


class Checker:
    def __init__(self):
        self.violations = defaultdict(list)  # by kind
        self.counts = Counter()
        self.events = Counter()  # These are by process and activity, and leave out the late ones.
        self.known, self._copied = _Known(), None
        self.era = self._reset_era = self._restore_era = 0
        self.holdings = {}  # This is the tag that each process last loaded, of each weights.
        self._last_version = {}
        self._written = {}  # This is the number of each writer's last acknowledged write to each resource.
        self._wiped = [{}]  # For each era, this is what had been written by the last reset.
        self._undone = {}  # These are the versions that the last restore undid, with their tags.

    def blame(self, kind, detail):
        self.violations[kind].append(detail)

    def take(self, era, process, activity, event, *details):
        self.events[process, activity] += era == self.era
        getattr(self, f"_on_{event}")(_Call(era, process, activity), *details)

    def count_writes(self):
        return sum(self.counts[each] for each in ("rows inserted", "items put", "adds", "versions published"))

    def copied(self):
        """The folders were copied. No broker has run since the last event that was taken."""
        self._copied = copy.deepcopy(self.known)

    def restored(self):
        """The copy is back in place, and was made in this era."""
        lost, self.known = self.known, self._copied
        self.known.doubts.update(lost.sums.keys())  # An add may have been under way when the copy was made.
        self.known.sums.update(dict.fromkeys(lost.sums, 0))
        self._undone = {name: lost.tags[name] for name in lost.versions}
        self._restore_era = self._begin_era(self._wiped[-1])

    def reset(self):
        """A reset has returned, and no event was taken since it began. Ids are never used again, so they stay bound."""
        old, self.known, self._undone = self.known, _Known(), {}
        self.known.sums.update(dict.fromkeys(old.sums, 0))
        for resource in *TABLES, "queue":
            self.known.tags[resource], self.known.ids[resource] = old.tags[resource], old.ids[resource]
        self._audit_acknowledgements(old)
        self._reset_era = self._begin_era(dict(self._written))

    def _begin_era(self, wiped):
        self._wiped.append(wiped)
        self._last_version.clear()
        self.era += 1
        return self.era

    def found(self, table, key, tag):
        """An audit has drawn a row."""
        self._see(_Call(self.era, 0, "audit"), table, [tag])
        self._bind(table, key, tag)

    def audit_table(self, table, end):
        """The table has had `end` rows, and all that it held have been found. No event was taken meanwhile."""
        known = self.known
        if end < known.ends[table]:
            self.blame(LOST, f"{table}: it had taken {known.ends[table]} rows, and now says {end}")
        known.ends[table] = end
        for tag in sorted(known.unseen_rows.pop(table, ())):
            if tag not in known.ids[table]:
                self.blame(LOST, f"{table}: {describe(tag)} was acknowledged, and is not there")

    def audit_counter(self, key, value, acknowledged_before):
        """The events up to the reading of `value` have been taken. One more `add` may have been under way."""
        if value < acknowledged_before:
            self.blame(LOST, f"store: counter {key} is {value}, after {acknowledged_before} adds")
        if value > self.known.sums[key] + self.known.doubts[key] + 1:
            verdict = OUTLIVED if int(key.rpartition("/")[2]) < self._reset_era else TWICE
            self.blame(verdict, f"store: counter {key} is {value}, after {self.known.sums[key]} adds")

    def audit_weights(self, name, version):
        if version < self.known.versions[name]:
            self.blame(LOST, f"{name}: it is at version {version}, after {self.known.versions[name]}")

    def audit_subscriber(self, process, name, newest):
        """The subscriber has had time to load the broker's newest version, whose content has the tag `newest`."""
        if (held := self.holdings.get((process, name))) != newest:
            has = "nothing" if held is None else describe(held)
            self.blame(STALE, f"{name}: subscriber {process} ends with {has}, and the broker has {describe(newest)}")

    def undelivered(self):
        return self.known.put - self.known.last_asked.keys()

    def audit_drained_queue(self):
        for tag in sorted(self.undelivered()):
            self.blame(UNDELIVERED, f"queue: {describe(tag)}")
        self._audit_acknowledgements(self.known)
        latest = {}
        for _, tag in sorted(self.known.tags["queue"].items()):
            if tag < (before := latest.get(writer_of(tag), tag)):
                self.blame(BACKWARDS, f"queue: {describe(tag)} was admitted after {describe(before)}")
            latest[writer_of(tag)] = tag

    def _audit_acknowledgements(self, known):
        for tag, done in known.first_done.items():
            if known.last_asked[tag] > done:
                self.blame(LOST, f"queue: {describe(tag)} came again after its acknowledgement")

    def _bind(self, resource, key, tag):
        """An id or a version always holds the same write, and a write has only one."""
        if (before := self.known.tags[resource].setdefault(key, tag)) != tag:
            self.blame(LOST, f"{resource}: {key} held {describe(before)}, and then {describe(tag)}")
        if (other := self.known.ids[resource].setdefault(tag, key)) != key:
            self.blame(TWICE, f"{resource}: {describe(tag)} is both {other} and {key}")

    def _see(self, call, resource, tags):
        for tag in set(tags):
            if number_of(tag) <= self._wiped[call.era].get((resource, writer_of(tag)), 0):
                self.blame(OUTLIVED, f"{resource}: {describe(tag)} came to process {call.process}'s {call.activity}")

    def _on_wrote(self, call, tags):
        """These writes, and their writer's earlier ones, must not outlive the next reset."""
        self._written[call.activity, call.process] = number_of(tags[-1])

    def _on_saw(self, call, resource, tags):
        self.counts["prefetched batches"] += 1
        self._see(call, resource, tags)

    def _on_inserted(self, call, tags):
        self.counts["rows inserted"] += len(tags)
        self._on_wrote(call, tags)
        if call.era == self.era:
            self.known.unseen_rows[call.activity].update(tags)

    def _on_sampled(self, call, table, ids, tags):
        self.counts["rows sampled"] += len(ids)
        self._see(call, table, tags)
        if call.era >= self._restore_era:
            for key, tag in zip(ids, tags, strict=True):
                self._bind(table, key, tag)

    def _on_added(self, call, total):
        self.counts["adds"] += 1
        known, key = self.known, counter(call.process, call.era)
        if call.era < self.era:
            known.doubts[key] += 1
            return
        last, known.sums[key] = known.sums[key], total
        if not 0 <= total - last - 1 <= known.doubts.pop(key, 0):
            self.blame(TWICE if total > last else LOST, f"store: adding 1 to counter {key}, at {last}, gave {total}")

    def _on_published(self, call, version, tag):
        self.counts["versions published"] += 1
        self._on_wrote(call, [tag])
        name, last = call.activity, self._note_version(call, version, tag)
        if last is not None and version != last + 1:  # each name has one publisher at a time
            self.blame(TWICE if version > last else LOST, f"{name}: the version after {last} was {version}")
        if call.era == self.era and self._undone.get(name, {}).get(version, tag) != tag:
            self.counts["version numbers used again"] += 1

    def _on_loaded(self, call, version, tag):
        self.counts["versions loaded"] += 1
        name, last = call.activity, self._note_version(call, version, tag)
        self.holdings[call.process, name] = tag
        self._see(call, name, [tag])
        if last is not None and version <= last:
            self.blame(BACKWARDS, f"{name}: subscriber {call.process} loaded version {version} after {last}")

    def _note_version(self, call, version, tag):
        """Returns the version that this process last had in this era, if any."""
        era, process, name = call
        if era < self.era:
            return None
        self._bind(name, version, tag)
        self.known.versions[name] = max(version, self.known.versions.get(name, 0))
        last, self._last_version[process, name] = self._last_version.get((process, name)), version
        return last

    def _on_put(self, call, tag):
        self.counts["items put"] += 1
        self._on_wrote(call, [tag])
        if call.era == self.era:
            self.known.put.add(tag)

    def _on_leased(self, call, item_id, tag):
        if call.era >= self._restore_era:
            self._bind("queue", item_id, tag)

    def _on_got(self, call, tag, asked):
        last_asked = self.known.last_asked
        self.counts["items delivered again" if tag in last_asked else "items delivered"] += 1
        self._see(call, "queue", [tag])
        last_asked[tag] = max(asked, last_asked.get(tag, asked))

    def _on_done(self, call, tag, when):
        if call.era == self.era:
            self.known.first_done[tag] = min(when, self.known.first_done.get(tag, when))

    def _on_refused(self, call, heard, message):
        """A write may raise `Finished` only until its client has heard of a reset. It may still have been applied."""
        self.counts["writes refused for a reset"] += 1
        if heard >= self._reset_era:
            self.blame(FAILED, f"{call.activity}, in process {call.process}: {message}")
        self._last_version.pop((call.process, call.activity), None)
        if call.activity == "store":
            self.known.doubts[counter(call.process, call.era)] += 1

    def _on_outlived(self, call, what):
        self.blame(OUTLIVED, f"{call.activity}: {what}")

    def _on_torn(self, call, tag):
        self.blame(TORN, f"{call.activity}: {describe(tag)}, as process {call.process} read it")

    def _on_failed(self, call, trace):
        self.blame(FAILED, f"{call.activity}, in process {call.process}: {trace}")
