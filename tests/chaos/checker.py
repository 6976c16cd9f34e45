"""Judges the history, and what audits find in the broker. It does no I/O."""

from collections import Counter, defaultdict

from tests.chaos.items import describe

LOST, TWICE, TORN, BACKWARDS = "lost", "applied twice", "torn", "went backwards"
UNDELIVERED, FAILED, STUCK = "never delivered", "failed", "stuck"


class Checker:
    def __init__(self):
        self.violations = defaultdict(list)  # by kind
        self.counts = Counter()
        self.events = Counter()  # by process and activity
        self.sums = {}  # each writer's counter, as last acknowledged
        self.versions = {}  # the highest of each weights that was acknowledged or loaded
        self._unseen_rows = defaultdict(set)  # acknowledged, and not yet found by an audit
        self._tags = defaultdict(dict)  # for each resource, what was found under an id or a version
        self._ids = defaultdict(dict)  # and the reverse
        self._ends = Counter()
        self._last_version = {}
        self._put, self._last_asked, self._first_done = set(), {}, {}

    def blame(self, kind, detail):
        self.violations[kind].append(detail)

    def take(self, process, activity, event, *details):
        self.events[process, activity] += 1
        getattr(self, f"_on_{event}")(process, activity, *details)

    def bind(self, resource, key, tag):
        """An id or a version always holds the same write, and a write has only one."""
        if (before := self._tags[resource].setdefault(key, tag)) != tag:
            self.blame(LOST, f"{resource}: {key} held {describe(before)}, and then {describe(tag)}")
        if (other := self._ids[resource].setdefault(tag, key)) != key:
            self.blame(TWICE, f"{resource}: {describe(tag)} is both {other} and {key}")

    def audit_table(self, table, end):
        """The table has had `end` rows, and all that it held have been bound. No event was taken meanwhile."""
        if end < self._ends[table]:
            self.blame(LOST, f"{table}: it had taken {self._ends[table]} rows, and now says {end}")
        self._ends[table] = end
        for tag in sorted(self._unseen_rows.pop(table, ())):
            if tag not in self._ids[table]:
                self.blame(LOST, f"{table}: {describe(tag)} was acknowledged, and is not there")

    def audit_counter(self, writer, value, acknowledged_before):
        """The events up to the reading of `value` have been taken. One more `add` may have been under way."""
        if value < acknowledged_before:
            self.blame(LOST, f"store: writer {writer}'s counter is {value}, after {acknowledged_before} adds")
        if value > self.sums[writer] + 1:
            self.blame(TWICE, f"store: writer {writer}'s counter is {value}, after {self.sums[writer]} adds")

    def audit_weights(self, name, version):
        if version < self.versions[name]:
            self.blame(LOST, f"{name}: it is at version {version}, after {self.versions[name]}")

    def audit_drained_queue(self):
        for tag in sorted(self._put - self._last_asked.keys()):
            self.blame(UNDELIVERED, f"queue: {describe(tag)}")
        for tag, done in self._first_done.items():
            if self._last_asked[tag] > done:
                self.blame(LOST, f"queue: {describe(tag)} came again after its acknowledgement")

    def _on_inserted(self, process, table, tags):
        self.counts["rows inserted"] += len(tags)
        self._unseen_rows[table].update(tags)

    def _on_sampled(self, process, activity, table, ids, tags):
        self.counts["rows sampled"] += len(ids)
        for key, tag in zip(ids, tags, strict=True):
            self.bind(table, key, tag)

    def _on_added(self, writer, activity, total):
        self.counts["adds"] += 1
        expected, self.sums[writer] = self.sums.get(writer, 0) + 1, total
        if total != expected:
            self.blame(
                TWICE if total > expected else LOST, f"store: writer {writer} added 1 to {expected - 1}: {total}"
            )

    def _on_published(self, writer, name, version, tag):
        self.counts["versions published"] += 1
        last = self._note_version(writer, name, version, tag)
        if last is not None and version != last + 1:  # each name has one publisher at a time
            self.blame(TWICE if version > last else LOST, f"{name}: the version after {last} was {version}")

    def _on_loaded(self, process, name, version, tag):
        self.counts["versions loaded"] += 1
        last = self._note_version(process, name, version, tag)
        if last is not None and version <= last:
            self.blame(BACKWARDS, f"{name}: subscriber {process} loaded version {version} after {last}")

    def _note_version(self, process, name, version, tag):
        self.bind(name, version, tag)
        self.versions[name] = max(version, self.versions.get(name, 0))
        last, self._last_version[process, name] = self._last_version.get((process, name)), version
        return last

    def _on_put(self, writer, activity, tag):
        self.counts["items put"] += 1
        self._put.add(tag)

    def _on_leased(self, process, activity, item_id, tag):
        self.bind("queue", item_id, tag)

    def _on_got(self, process, activity, tag, asked):
        self.counts["items delivered again" if tag in self._last_asked else "items delivered"] += 1
        self._last_asked[tag] = max(asked, self._last_asked.get(tag, asked))

    def _on_done(self, process, activity, tag, when):
        self._first_done[tag] = min(when, self._first_done.get(tag, when))

    def _on_torn(self, process, activity, tag):
        self.blame(TORN, f"{activity}: {describe(tag)}, as process {process} read it")

    def _on_failed(self, process, activity, trace):
        self.blame(FAILED, f"{activity}, in process {process}: {trace}")
