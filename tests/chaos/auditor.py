"""Reads the broker's state, past the proxy, and sets it against the history."""

from tests.chaos import items
from tests.chaos.checker import LOST, TORN
from tests.helpers import PATIENCE, stats_of

_MOST_DRAWS = 100  # of twice a table's capacity each; half a dozen see every row


class Auditor:
    def __init__(self, client, history, checker):
        self._client, self._history, self._checker = client, history, checker
        self._tables = {name: client.replay(name, **settings) for name, settings in items.TABLES.items()}
        self._origins = {}

    def catch_up(self):
        for event in self._history.news():
            self._checker.take(*event)

    def learn_origins(self):
        """Each table's first id. Call it before anything is evicted, and while nothing is inserted."""
        for name, table in self._tables.items():
            ids, size = set(), len(table)
            while len(ids) < size:
                ids.update(table.sample(64).ids.tolist())
            self._origins[name] = min(ids)

    def audit(self):
        checker = self._checker
        self.catch_up()
        for name in self._tables:
            checker.audit_table(name, self._read_table(name))
        for name in checker.versions:
            checker.audit_weights(name, stats_of(self._client.weights(name)).get("version", 0))
        acknowledged, store = dict(checker.sums), self._client.store()
        counters = store.get_many(list(store))
        self.catch_up()
        for writer, before in acknowledged.items():
            checker.audit_counter(writer, counters.get(str(writer), 0), before)

    def _read_table(self, name):
        """Samples until it has seen every row that the table now holds. Returns how many it has ever taken."""
        table, origin = self._tables[name], self._origins[name]
        stats = stats_of(table)
        end = stats.get("inserts", 0)
        unseen = set(range(origin + stats.get("evictions", 0), origin + end))
        for _ in range(_MOST_DRAWS):
            if not unseen:
                return end
            sample = table.sample(2 * items.TABLES[name]["capacity"], timeout=PATIENCE)
            for tag in items.torn_rows(name, sample.data):
                self._checker.blame(TORN, f"{name}: {items.describe(tag)}")
            for key, tag in set(zip(sample.ids.tolist(), sample.data["tag"].tolist(), strict=True)):
                self._checker.bind(name, key, tag)
                unseen.discard(key)
            first = origin + stats_of(table)["evictions"]
            unseen = {key for key in unseen if key >= first}
        self._checker.blame(LOST, f"{name}: {len(unseen)} of its ids are never drawn")
        return end
