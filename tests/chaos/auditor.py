"""Reads the brokers' state, past the proxies, and sets it against the history."""

import time

from tensorbroker.protocol import SHARD_SHIFT
from tests.chaos import items
from tests.chaos.checker import LOST, TORN
from tests.helpers import PATIENCE, stats_of


class Auditor:
    def __init__(self, client, shards, history, checker):
        self._client, self._shards, self._history, self._checker = client, range(shards), history, checker
        self._tables = {name: client.replay(name, **settings) for name, settings in items.TABLES.items()}
        self._origins = {}  # These are the first ids, by table and shard.

    def catch_up(self):
        for event in self._history.news():
            self._checker.take(*event)

    def forget_origins(self):
        """The tables may be other ones from now on. The next audit must come before they evict anything."""
        self._origins.clear()

    def audit(self):
        checker = self._checker
        self.catch_up()
        for name in self._tables:
            checker.audit_table(name, self._read_table(name))
        for name in checker.known.versions:
            checker.audit_weights(name, stats_of(self._client.weights(name)).get("version", 0))
        acknowledged, store = dict(checker.known.sums), self._client.store()
        counters = store.get_many(list(store))
        self.catch_up()
        for key, before in acknowledged.items():
            checker.audit_counter(key, counters.get(key, 0), before)

    def newest(self, name):
        """The broker's newest version of some weights, and the tag of its content."""
        latest = self._client.weights(name).subscribe(push=False).latest(timeout=PATIENCE)
        return latest.version, int(latest.data["tag"][0])

    def _read_table(self, name):
        """Samples until it has seen every row that the table now holds. Returns how many it has ever taken."""
        ends = [stats_of(self._tables[name], shard).get("inserts", 0) for shard in self._shards]
        seen, deadline = set(), time.monotonic() + PATIENCE
        while unseen := sum(self._count_unseen(name, shard, end, seen) for shard, end in enumerate(ends) if end):
            if time.monotonic() > deadline:
                self._checker.blame(LOST, f"{name}: {unseen} of its ids are never drawn")
                break
            for key, tag in (new := self._draw(name) - seen):
                self._checker.found(name, key, tag)
            seen |= new
        return sum(ends)

    def _count_unseen(self, name, shard, end, seen):
        """A shard's first id is certain once the ids that were seen span all the rows that it has ever taken."""
        stats, ids = stats_of(self._tables[name], shard), {key for key, _ in seen if key >> SHARD_SHIFT == shard}
        if (name, shard) not in self._origins:
            if not ids or max(ids) - min(ids) + 1 < stats["inserts"]:
                return end
            self._origins[name, shard] = min(ids)
        origin = self._origins[name, shard]
        return len(set(range(origin + stats["evictions"], origin + end)) - ids)

    def _draw(self, name):
        sample = self._tables[name].sample(2 * items.TABLES[name]["capacity"], timeout=PATIENCE)
        for tag in set(items.torn_rows(name, sample.data)):
            self._checker.blame(TORN, f"{name}: {items.describe(tag)}")
        return set(zip(sample.ids.tolist(), sample.data["tag"].tolist(), strict=True))
