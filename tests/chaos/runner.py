"""The run: rounds of load and faults, each ended by a `kill -9` of a broker or the relay, a restart and an audit."""

import contextlib
import functools
import random
import time
import traceback
from collections import Counter

import tensorbroker as tb
from tests.chaos import items
from tests.chaos.auditor import Auditor
from tests.chaos.backups import Backups
from tests.chaos.checker import FAILED, Checker
from tests.chaos.cluster import LEASE, ROLES, Cluster, kill, paused
from tests.chaos.history import History
from tests.chaos.rewinds import Rewinds
from tests.chaos.supervisor import Supervisor, Violated
from tests.chaos.writer import Writer
from tests.helpers import in_thread
from tests.proxy import REPLIES, REQUESTS


class Conductor:
    def __init__(self, folder, scenario, seed, sabotage=None, backups=False):
        self.checker, self.faults = Checker(), Counter()
        self._folder, self._scenario, self._seed, self._sabotage = folder, scenario, seed, sabotage
        self._random, self._takes_backups = random.Random(seed), backups

    def run(self, kills):
        """Stops at the first violation, which it leaves with the checker."""
        with contextlib.ExitStack() as undo, contextlib.suppress(Violated):
            try:
                self._begin(undo)
                faults = self._deal()
                for number in range(kills):
                    self._play_round(number, faults)
                self._drain()
            except tb.Error:
                self._auditor.catch_up()
                self.checker.blame(FAILED, f"one of the conductor's calls: {traceback.format_exc()}")

    def _begin(self, undo):
        self._cluster = cluster = Cluster(self._folder, self._scenario, self._seed, self._sabotage, undo)
        self._direct = undo.enter_context(cluster.join(cluster.shards, shm=True))
        self._proxied = undo.enter_context(cluster.join(cluster.routes[-1], shm=False))
        self._auditor = Auditor(self._direct.client, len(cluster.shards), History(self._folder), self.checker)
        self._supervisor = Supervisor(cluster, self._auditor, self.checker)
        self._supervisor.start(*cluster.servers)
        self._writer = Writer(self._proxied, "conductor's", self._seed)
        for write in self._writer.activities.values():
            write()
        self._supervisor.audit()
        if self._scenario.rewinds:
            self._rewinds = Rewinds(cluster, self._supervisor, self._auditor, self.checker, self._direct, self.faults)
        elif self._takes_backups:
            self._writer.fill_tables(self._supervisor.audit)
        self._backups = Backups(cluster, self._supervisor, self.checker, self.faults)
        for role in ROLES:
            cluster.start_worker(*role)

    def _play_round(self, number, faults):
        servers = self._cluster.servers
        blow = functools.partial(self._kill_server, servers[number % len(servers)], in_recovery=number % 4 == 2)
        self._supervisor.await_progress()
        if self._takes_backups:
            self._backups.take(number, next(faults))
        for _ in range(2):
            next(faults)()
            time.sleep(self._random.uniform(0, 0.1))
        if number % 4 == 0:
            self._lose_replies(blow)
        else:
            blow()
        self._supervisor.audit()
        if self._scenario.rewinds:
            self._rewinds.after_round(number)

    def _deal(self):
        """Every kind of fault once, in a new order each time."""
        deck = [self._cut, self._cut_mid_message, self._stall, self._pause_server, self._pause_worker]
        deck += [lambda: self._replace("producer"), lambda: self._replace("consumer")]
        deck += [lambda: self._lose_replies(self._cut)]
        while True:
            yield from self._random.sample(deck, len(deck))

    def _pick(self, choices):
        return self._random.choice(choices) if choices[1:] else choices[0]

    def _cut(self):
        self.faults["cuts"] += 1
        self._pick(self._cluster.proxies).cut()

    def _cut_mid_message(self):
        self.faults["cuts"] += 1
        proxy = self._pick(self._cluster.proxies)
        proxy.cut_after(self._random.randint(1, 20_000), self._random.choice([REQUESTS, REPLIES]))

    def _stall(self):
        proxy = self._pick(self._cluster.proxies)
        proxy.stall(*self._random.choice([[REQUESTS], [REPLIES], [REQUESTS, REPLIES]]))
        self._linger("stalls")
        proxy.resume()

    def _pause_server(self):
        server = self._pick(self._cluster.servers)
        with paused(server.process):
            self._linger(f"{server.kind} pauses")

    def _pause_worker(self):
        with paused(self._cluster.workers[self._random.choice(ROLES)].process):
            self._linger("worker pauses")

    def _linger(self, fault):
        outlasts_lease = self._random.random() < 0.08
        self.faults.update([fault, "faults longer than the lease"] if outlasts_lease else [fault])
        time.sleep(1.25 * LEASE if outlasts_lease else self._random.uniform(0.02, 0.2))

    def _replace(self, role):
        self.faults[f"{role} kills"] += 1
        shm = self._random.random() < 0.5
        self._retire(role, shm)
        self._cluster.start_worker(role, shm)

    def _retire(self, role, shm):
        """Kills a worker, and waits until the last of its writes has either arrived or never will."""
        process = self._cluster.workers.pop((role, shm)).process
        kill(process)
        self._supervisor.wait(
            "the brokers to miss a dead client",
            lambda: all(client["pid"] != process.pid for stats in self._direct.stats() for client in stats["clients"]),
        )

    def _lose_replies(self, blow):
        """Strikes when a write has certainly been applied, and its acknowledgement has certainly not arrived."""
        route, writer, applied = self._cluster.routes[-1], self._writer, False
        self._finish([in_thread(self._proxied.hear)])
        while not applied:  # on a slow machine the client may give up on its connection before it has sent anything
            self._finish([in_thread(writer.add)])
            (key, total), give_up = writer.last_add, time.monotonic() + LEASE
            for proxy in route:
                proxy.stall(REPLIES)
            writes = [in_thread(write) for write in writer.activities.values()]
            while not applied and time.monotonic() < give_up:
                applied = self._direct.client.store().get(key, 0) > total
            if applied:
                self.faults["lost acknowledgements"] += 1
                blow()
            for proxy in route:
                if applied:
                    proxy.cut()
                proxy.resume()
            self._finish(writes)

    def _kill_server(self, server, in_recovery):
        self._supervisor.look()
        self.faults[f"{server.kind} kills"] += 1
        kill(server.process)
        if in_recovery:
            self.faults["kills while starting"] += 1
            with self._cluster.start_server(server):
                time.sleep(self._random.uniform(0, 0.1))
                kill(server.process)
        self._supervisor.start(server)

    def _drain(self):
        self._supervisor.await_progress()
        for shm in True, False:
            self._retire("producer", shm)
        queue = self._direct.client.queue("queue", **items.QUEUE)
        self._supervisor.wait("the queue to drain", lambda: not len(queue))
        self._supervisor.audit()
        self.checker.audit_drained_queue()
        for name in items.WEIGHTS:
            self._supervisor.await_subscribers(name)

    def _finish(self, writes):
        self._supervisor.wait("the conductor's writes", lambda: all(write.done() for write in writes), judge=False)
        for error in filter(None, (write.exception() for write in writes)):
            self.checker.blame(FAILED, f"one of the conductor's writes: {error!r}")
