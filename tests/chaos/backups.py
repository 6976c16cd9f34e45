"""A backup taken under load and faults, and the audit of the brokers that are then started on it."""

import contextlib
import copy
import shutil
from collections import Counter

import numpy as np

import tensorbroker as tb
from tensorbroker.protocol import SHARD_SHIFT
from tests.chaos import items
from tests.chaos.checker import FAILED, LOST, TORN, TWICE
from tests.helpers import PATIENCE, stats_of


class Backups:
    def __init__(self, cluster, supervisor, checker, faults):
        self._cluster, self._supervisor, self._checker, self._faults = cluster, supervisor, checker, faults
        self._path = cluster.data.with_name("backup")

    def take(self, number, fault):
        """The backup goes through the proxies, while the workers write and `fault` strikes."""
        cluster, supervisor, checker = self._cluster, self._supervisor, self._checker
        supervisor.audit()  # The producers may then insert their next ration.
        before = copy.deepcopy(checker.known)
        writes = checker.count_writes()
        process = cluster.start_backup(self._path, cluster.routes[number % len(cluster.routes)])
        fault()
        supervisor.wait("the backup", lambda: process.exitcode is not None)
        checker.counts["writes during backups"] += checker.count_writes() - writes
        supervisor.audit()  # This finds the id of every row that was acknowledged.
        if process.exitcode:
            checker.blame(FAILED, f"backup {number} exited with code {process.exitcode}")
        else:
            self._audit(before)
        supervisor.look()
        self._faults["backups"] += 1
        shutil.rmtree(self._path)

    def _audit(self, before):
        shards = len(self._cluster.shards)
        folders = [self._path / f"shard-{index}" for index in range(shards)] if shards > 1 else [self._path]
        with contextlib.ExitStack() as undo:
            addresses = [undo.enter_context(tb.serve(data_dir=folder)).address for folder in folders]
            client = undo.enter_context(tb.connect(addresses, namespace="chaos"))
            for name, settings in items.TABLES.items():
                self._audit_table(client.replay(name, **settings), before)
            self._audit_queue(client.queue("queue", **items.QUEUE), before)
            counters = dict(client.store())
            for key, acknowledged in before.sums.items():
                self._checker.audit_counter(key, counters.get(key, 0), acknowledged)
            for name, version in before.versions.items():
                self._audit_weights(client.weights(name), version)

    def _audit_table(self, table, before):
        """A row may be missing only if it is older than all the rows of a shard that is full."""
        checker, name, shards = self._checker, table.name, len(self._cluster.shards)
        found = {}
        for part in table.scan(1000):
            for tag in items.torn_rows(name, part.data):
                checker.blame(TORN, f"backup of {name}: {items.describe(tag)}")
            found |= zip(part.ids.tolist(), part.data["tag"].tolist(), strict=True)
        for key, tag in found.items():
            checker.found(name, key, tag)
        checker.counts["rows found in backups"] += len(found)
        ids = np.array(list(found), np.int64)
        for shard in range(shards):
            own, inserts = ids[ids >> SHARD_SHIFT == shard], stats_of(table, shard).get("inserts", 0)
            if len(own) != min(inserts, items.TABLES[name]["capacity"] // shards):
                checker.blame(LOST, f"backup of {name}: shard {shard} has {len(own)} of {inserts} rows")
            oldest = own.min() if len(own) else 0
            for tag in before.unseen_rows[name] | before.ids[name].keys():
                key = checker.known.ids[name][tag]
                if key >> SHARD_SHIFT == shard and key >= oldest and key not in found:
                    checker.blame(LOST, f"backup of {name}: {items.describe(tag)} was acknowledged, and is not there")

    def _audit_queue(self, queue, before):
        """An item may be missing only if a consumer has had it."""
        checker, found = self._checker, Counter()
        for _ in range(len(queue)):
            with queue.get(timeout=PATIENCE) as item:
                found[item["tag"]] += 1
                if not items.is_whole_parcel(item):
                    checker.blame(TORN, f"backup of the queue: {items.describe(item['tag'])}")
        checker.counts["items found in backups"] += len(found)
        for tag in before.put - found.keys() - checker.known.last_asked.keys():
            checker.blame(LOST, f"backup of the queue: {items.describe(tag)} was acknowledged, and is not there")
        for tag in (tag for tag, count in found.items() if count > 1 or tag in before.first_done):
            checker.blame(TWICE, f"backup of the queue: {items.describe(tag)} would be delivered again")

    def _audit_weights(self, weights, acknowledged):
        checker, name = self._checker, weights.name
        if (version := stats_of(weights).get("version", 0)) < acknowledged:
            checker.blame(LOST, f"backup of {name}: it is at version {version}, after {acknowledged}")
            return
        tree = weights.subscribe(push=False).latest(timeout=PATIENCE).data
        tag = int(tree["tag"][0])
        if not items.is_whole_model(name, tree) or checker.known.tags[name].get(version, tag) != tag:
            checker.blame(TORN, f"backup of {name}: version {version} holds {items.describe(tag)}")
