"""The two ways in which data goes on purpose, under load: a reset, and a restore from an older copy."""

import concurrent.futures
import contextlib
import shutil

from tests.chaos import items
from tests.chaos.absentee import Absentee
from tests.chaos.cluster import LEASE, cut_off, kill, paused
from tests.chaos.reader import Reader, note_leases
from tests.chaos.writer import Writer
from tests.helpers import PATIENCE, in_thread, stats_of

_CYCLE = 5  # Of so many rounds, one ends with a copy, the next with a restore, and the next with a reset.


class Rewinds:
    def __init__(self, cluster, supervisor, auditor, checker, direct, faults):
        """`direct` is a member that no proxy cuts off."""
        self._cluster, self._supervisor, self._auditor, self._checker = cluster, supervisor, auditor, checker
        self._direct, self._faults, self._copy = direct, faults, cluster.data.with_name("copy")
        self._writer, self._reader = Writer(direct, items.RARE, 0), Reader(direct, prefetching=False)
        self._reader.prefetch_samples()
        note_leases(direct)
        self._refill()

    def after_round(self, number):
        cycle, place = divmod(number, _CYCLE)
        if place == 0:
            self._take_copy()
        elif place == 1:
            self._restore(unseen=cycle % 2 == 0)
        elif place == 2:
            routes = self._cluster.routes
            self._reset(routes[cycle % len(routes)], restart=cycle // len(routes) % 2 == 0)

    def _take_copy(self):
        """The consumers are held, so that the copy has items in its queue."""
        self._faults["copies"] += 1
        with contextlib.ExitStack() as undo:
            for worker in self._cluster.consumers():
                undo.enter_context(paused(worker.process))
            self._supervisor.look()
            self._supervisor.wait("an item that no consumer has got", self._checker.undelivered)
            self._kill_shards()
        self._checker.copied()
        shutil.copytree(self._cluster.data, self._copy)
        self._supervisor.start(*self._cluster.shards)
        self._supervisor.audit()

    def _restore(self, unseen):
        """If it is `unseen`, subscribers come back to weights with the number that they hold, and other content."""
        self._faults["restores"] += 1
        self._publish()
        undone, _ = self._auditor.newest(items.RARE)
        self._kill_shards()
        with cut_off(self._cluster.proxies):
            shutil.rmtree(self._cluster.data)
            self._copy.rename(self._cluster.data)
            self._checker.restored()
            self._cluster.era.value = self._checker.era
            self._supervisor.start(*self._cluster.shards)
            self._direct.hear()
            self._audit_copy()
            while unseen and self._auditor.newest(items.RARE)[0] < undone:
                self._writer.publish()
        self._supervisor.await_subscribers(items.RARE)
        self._publish()
        self._supervisor.audit()

    def _audit_copy(self):
        """The workers are cut off, so all that is found was in the copy."""
        queue = self._direct.client.queue("queue", **items.QUEUE)
        for _ in range(len(queue)):
            self._reader.get()
        self._auditor.catch_up()
        self._checker.audit_drained_queue()
        self._supervisor.audit()

    def _reset(self, route, restart):
        """The clients on one route miss the reset, and the others race it. With `restart`, only the journals tell."""
        self._faults["resets"] += 1
        owed = self._checker.undelivered()
        self._supervisor.wait("the queue's items to be delivered", lambda: not owed & self._checker.undelivered())
        with self._cluster.join(route, shm=False) as member:
            absentee = Absentee(member)
            with cut_off(route):
                absentee.strand_a_write()
                self._supervisor.look()
                reads = self._reset_slowly()
                self._checker.reset()
                self._cluster.era.value = self._checker.era
                self._auditor.forget_origins()
                if restart:
                    self._kill_shards()
                    self._supervisor.start(*self._cluster.shards)
            absentee.come_back()
        self._direct.hear()
        self._refill()
        self._supervisor.wait("the reads that began during the reset", reads.done)
        reads.result()
        self._reader.activities["batches"]()
        self._supervisor.look()

    def _reset_slowly(self):
        """A learner fetches batches after the first shard has been emptied, and before the last one has.

        Returns the future of those reads, which may have to wait for the next run's rows.
        """
        link, weights = self._cluster.lopsided[-1], self._direct.client.weights(items.RARE)
        with self._cluster.join(self._cluster.lopsided, shm=False) as member:
            member.stats()  # It is now connected to every shard.
            link.stall()
            reset = in_thread(member.client.reset, timeout=PATIENCE)
            self._supervisor.wait("the first shard's reset", lambda: not stats_of(weights).get("version"), judge=False)
            reads = in_thread(self._fetch_ahead)
            concurrent.futures.wait([reads], LEASE / 2)
            link.resume()
            reset.result()
        return reads

    def _fetch_ahead(self):
        table = self._direct.client.replay("frames", **items.TABLES["frames"])
        len(table)  # This creates the table again on the first shard.
        self._reader.activities["batches"]()
        table.sample(1)  # The prefetched batches arrive ahead of this one.

    def _refill(self):
        self._publish()
        self._writer.fill_tables(self._supervisor.audit)

    def _publish(self):
        self._writer.publish()
        self._supervisor.await_subscribers(items.RARE)

    def _kill_shards(self):
        self._faults["kills of all shards at once"] += 1
        self._supervisor.look()
        for shard in self._cluster.shards:
            kill(shard.process)
        self._auditor.catch_up()
