"""The run: rounds of load and faults, each ended by a `kill -9` of the broker, a restart and an audit."""

import contextlib
import random
import time
from collections import Counter

import tensorbroker as tb
from tests.chaos import items
from tests.chaos.auditor import Auditor
from tests.chaos.checker import FAILED, STUCK, Checker
from tests.chaos.cluster import LEASE, ROLES, Cluster, kill, paused
from tests.chaos.history import Diary, History
from tests.chaos.processes import connect
from tests.chaos.writer import Writer
from tests.helpers import PATIENCE, in_thread
from tests.proxy import REPLIES, REQUESTS


class _Violated(Exception):
    pass


class Conductor:
    def __init__(self, folder, seed, sabotage=None):
        self.checker, self.faults = Checker(), Counter()
        self._folder, self._seed, self._sabotage, self._random = folder, seed, sabotage, random.Random(seed)

    def run(self, kills):
        """Stops at the first violation, which it leaves with the checker."""
        with contextlib.ExitStack() as undo, contextlib.suppress(_Violated):
            self._begin(undo)
            faults = self._deal()
            for number in range(kills):
                self._await_progress()
                for _ in range(2):
                    next(faults)()
                    time.sleep(self._random.uniform(0, 0.1))
                if number % 4 == 0:
                    self._lose_replies(self._kill_broker)
                else:
                    self._kill_broker(in_recovery=number % 4 == 2)
                self._audit()
            self._drain()

    def _begin(self, undo):
        self._cluster = cluster = Cluster(self._folder, self._seed, self._sabotage, undo)
        self._start_broker()
        self._direct, proxied = connect(cluster.address, True), connect(cluster.proxy.address, False)
        for client in self._direct, proxied:
            undo.callback(_close, client)
        diary = undo.enter_context(contextlib.closing(Diary(self._folder, 0)))
        self._writer = Writer(proxied, diary, "conductor's", self._seed)
        self._auditor = Auditor(self._direct, History(self._folder), self.checker)
        for write in self._writer.activities.values():
            write()
        self._auditor.learn_origins()
        for role in ROLES:
            cluster.start_worker(*role)

    def _deal(self):
        """Every kind of fault once, in a new order each time."""
        deck = [self._cut, self._cut_mid_message, self._stall, self._pause_broker, self._pause_worker]
        deck += [lambda: self._replace("producer"), lambda: self._replace("consumer")]
        deck += [lambda: self._lose_replies(self._cut)]
        while True:
            yield from self._random.sample(deck, len(deck))

    def _cut(self):
        self.faults["cuts"] += 1
        self._cluster.proxy.cut()

    def _cut_mid_message(self):
        self.faults["cuts"] += 1
        self._cluster.proxy.cut_after(self._random.randint(1, 20_000), self._random.choice([REQUESTS, REPLIES]))

    def _stall(self):
        self._cluster.proxy.stall(*self._random.choice([[REQUESTS], [REPLIES], [REQUESTS, REPLIES]]))
        self._linger("stalls")
        self._cluster.proxy.resume()

    def _pause_broker(self):
        with paused(self._cluster.broker):
            self._linger("broker pauses")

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
        self._wait(
            "the broker to miss a dead client",
            lambda: all(client["pid"] != process.pid for client in self._direct.stats()["clients"]),
        )

    def _lose_replies(self, blow):
        """Strikes when a write has certainly been applied, and its acknowledgement has certainly not arrived."""
        proxy, writer, applied = self._cluster.proxy, self._writer, False
        while not applied:  # on a slow machine the client may give up on its connection before it has sent anything
            self._finish([in_thread(writer.add)])
            expected, give_up = writer.counts["store"] + 1, time.monotonic() + LEASE
            proxy.stall(REPLIES)
            writes = [in_thread(write) for write in writer.activities.values()]
            while not applied and time.monotonic() < give_up:
                applied = self._direct.store().get("0", 0) >= expected
            if applied:
                self.faults["lost acknowledgements"] += 1
                blow()
                proxy.cut()
            proxy.resume()
            self._finish(writes)

    def _kill_broker(self, in_recovery=False):
        self._look()
        self.faults["broker kills"] += 1
        kill(self._cluster.broker)
        if in_recovery:
            self.faults["kills while starting"] += 1
            with self._cluster.start_broker():
                time.sleep(self._random.uniform(0, 0.1))
                kill(self._cluster.broker)
        self._start_broker()

    def _start_broker(self):
        with self._cluster.start_broker() as ready, contextlib.suppress(EOFError):
            if ready.poll(PATIENCE) and ready.recv():
                return
        self.checker.blame(FAILED, "the broker did not start")
        raise _Violated

    def _audit(self):
        self._auditor.audit()
        self._cluster.audits.value += 1
        self._look()

    def _drain(self):
        self._await_progress()
        for shm in True, False:
            self._retire("producer", shm)
        queue = self._direct.queue("queue", **items.QUEUE)
        self._wait("the queue to drain", lambda: not len(queue))
        self._audit()
        self.checker.audit_drained_queue()

    def _await_progress(self):
        """Every activity of every worker must move again, so no kill meets an idle broker."""
        events, before = self.checker.events, self.checker.events.copy()
        for (role, _), worker in self._cluster.workers.items():
            for activity in worker.activities:
                key = worker.number, activity
                self._wait(f"{role} {worker.number}'s {activity}", lambda key=key: events[key] > before[key])

    def _finish(self, writes):
        self._wait("the conductor's writes", lambda: all(write.done() for write in writes), judge=False)
        for error in filter(None, (write.exception() for write in writes)):
            self.checker.blame(FAILED, f"one of the conductor's writes: {error!r}")

    def _wait(self, what, condition, judge=True):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                self.checker.blame(STUCK, f"waited {PATIENCE} s for {what}")
                raise _Violated
            time.sleep(0.01)
            if judge:
                self._look()

    def _look(self):
        self._auditor.catch_up()
        for process in self._cluster.processes():
            if process.exitcode is not None:
                self.checker.blame(FAILED, f"a {process.name} exited by itself, with code {process.exitcode}")
        if self.checker.violations:
            raise _Violated


def _close(client):
    with contextlib.suppress(tb.Error):
        client.close(timeout=0)
