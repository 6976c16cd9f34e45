"""Waits, audits and restarts servers, and ends the run at the first violation."""

import contextlib
import time

from tests.chaos.checker import FAILED, STUCK
from tests.helpers import PATIENCE


class Violated(Exception):
    pass


class Supervisor:
    def __init__(self, cluster, auditor, checker):
        self._cluster, self._auditor, self._checker = cluster, auditor, checker

    def start(self, *servers):
        for server, ready in [(server, self._cluster.start_server(server)) for server in servers]:
            with ready, contextlib.suppress(EOFError):
                if ready.poll(PATIENCE) and ready.recv():
                    continue
            self._checker.blame(FAILED, f"the {server.kind} did not start")
            raise Violated

    def audit(self):
        self._auditor.audit()
        self._cluster.audits.value += 1
        self.look()

    def await_progress(self):
        """Every activity of every worker must move again, so no kill meets an idle broker."""
        events, before = self._checker.events, self._checker.events.copy()
        for (role, _), worker in self._cluster.workers.items():
            for activity in worker.activities:
                key = worker.number, activity
                self.wait(f"{role} {worker.number}'s {activity}", lambda key=key: events[key] > before[key])

    def await_subscribers(self, name):
        """Every consumer must come to hold the newest version of weights that nobody is publishing."""
        checker, (_, newest) = self._checker, self._auditor.newest(name)
        numbers = [worker.number for worker in self._cluster.consumers()]
        self._until(lambda: all(checker.holdings.get((number, name)) == newest for number in numbers))
        for number in numbers:
            checker.audit_subscriber(number, name, newest)
        self.look()

    def wait(self, what, condition, judge=True):
        if not self._until(condition, judge):
            self._checker.blame(STUCK, f"waited {PATIENCE} s for {what}")
            raise Violated

    def look(self):
        self._auditor.catch_up()
        for process in self._cluster.processes():
            if process.exitcode is not None:
                self._checker.blame(FAILED, f"a {process.name} exited by itself, with code {process.exitcode}")
        if self._checker.violations:
            raise Violated

    def _until(self, condition, judge=True):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
            if judge:
                self.look()
        return True
