"""A broker: the loop, with the core and perhaps a journal behind it."""

import contextlib
import functools
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorbroker._errors import Invalid, log, quote
from tensorbroker.config.options import Config, Declared
from tensorbroker.core.effects import Announce
from tensorbroker.core.replay import compiled
from tensorbroker.core.weights import Weights
from tensorbroker.journal import folder
from tensorbroker.journal.journal import Journal
from tensorbroker.journal.recovery import Recovery
from tensorbroker.monitor.query import Query, StatsCallback
from tensorbroker.protocol import WeightsVersion
from tensorbroker.server import garbage
from tensorbroker.server.dispatcher import Dispatcher
from tensorbroker.server.event_loop import EventLoop
from tensorbroker.server.publisher import Name, Publisher

_DRAIN = 10.0  # A broker that is stopping drains for at most so many seconds.
_LULL = 1  # A draining broker gives up after so many silent seconds. A chunk takes that long at 34 Mbit/s.


class Server(EventLoop):
    """The dispatcher, the publisher and the journal, which the loop's hooks drive."""

    def _claim(self, config: Config, undo: contextlib.ExitStack) -> None:
        if config.data_dir is not None:
            undo.callback(os.close, folder.claim(config.data_dir))

    def _open(self, undo: contextlib.ExitStack) -> None:
        compiled.load()
        config, now = self.config, time.monotonic()
        self._dispatcher = Dispatcher(config, self._pool, self._offloader, self._sockets.send, self._announce, now)
        self._handler, self._loop_stats = self._dispatcher, self._dispatcher.reporter.loop_stats
        self._publisher = Publisher(self._sockets.pub, self._newest, self._dispatcher.epoch, config.lease)
        undo.callback(self._dispatcher.responder.finish)  # This sends the replies that the journal held to the last.
        self._journal = config.data_dir and self._recover(config.data_dir, undo)
        self._dispatcher.reporter.note_start(config)
        for declared in config.declared:
            self._declare(declared)

    def _declare(self, declared: Declared) -> None:
        namespace = self._dispatcher.engine.namespace(declared.namespace)
        recovered = namespace.resources.get((declared.kind, declared.name))
        if recovered is None:
            namespace.create(declared.kind, declared.name, declared.settings, time.monotonic())
            return
        for setting, value in declared.settings.items():
            if value != recovered.settings[setting]:
                raise Invalid(
                    f"{self.config.data_dir} holds {recovered} of namespace {quote(namespace.name)} with "
                    f"{setting}={quote(recovered.settings[setting])}, but the configuration file declares "
                    f"{setting}={quote(value)}; declare it as it was, or start without its section and delete() it"
                )
        recovered.accept(declared.settings)

    def _recover(self, path: Path, undo: contextlib.ExitStack) -> Journal:
        dispatcher = self._dispatcher
        recovery = Recovery(path, dispatcher.engine, time.monotonic(), salvage=self.config.salvage)
        journal, now = Journal(path, self.config.fsync, self._waker.wake), time.monotonic()
        journal.resume(recovery, dispatcher.context, functools.partial(dispatcher.sessions.remember, now), now)
        dispatcher.context.change_log = journal
        if (budget := dispatcher.context.budget).free < budget.credit:
            log.warning("the data in %s takes %s bytes, which is more than max_memory", path, f"{budget.used:,}")
        undo.callback(journal.close)
        return journal

    def _tick(self, now: float) -> None:
        self._dispatcher.admin.backups.tick(now)  # It goes first, so that a pause of the broker ends no backup.
        self._dispatcher.sessions.expire(now)
        if self._journal:
            self._journal.tick(now)
        context = self._dispatcher.context
        if not context.chores and context.budget.is_worth_trimming():
            garbage.unpin_arenas()
            self._offloader.trim_heap()

    def _can_sleep(self, now: float) -> bool:
        dispatcher = self._dispatcher
        if self._journal or dispatcher.engine.busy or dispatcher.context.alarms or dispatcher.reporter.busy:
            return False
        if dispatcher.responder.owes:
            dispatcher.responder.end_turn(now)
        return not dispatcher.responder.owes

    def _serves_slow_crowd(self) -> bool:
        return self._dispatcher.sessions.is_slow_crowd()

    def _end_turn(self, ready: Mapping[Any, int], now: float) -> float:
        dispatcher = self._dispatcher
        if dispatcher.sessions.busy:
            dispatcher.sessions.expire(now)
        dispatcher.engine.turn(now)
        if self._journal:
            self._journal.turn()
        dispatcher.reporter.advance(now)
        dispatcher.responder.end_turn(now)
        busy = dispatcher.sessions.busy or dispatcher.engine.busy or dispatcher.reporter.busy
        return 0.0 if busy or dispatcher.responder.busy else dispatcher.engine.next_due

    def _expel(self) -> None:
        self._dispatcher.context.counters.bump_all()  # A client whose key is gone must not read on from its cache.
        super()._expel()

    def _stats(self, query: Query, answer: StatsCallback, now: float) -> None:
        self._dispatcher.reporter.ask(query, answer, now)

    def _problems(self) -> list[str]:
        fault = self._journal and self._journal.fault
        return super()._problems() + ([fault] if fault else [])

    def _drain(self) -> None:
        """Serves the requests that have arrived, and then only the large values that are on their way in or out."""
        dispatcher, router, started = self._dispatcher, self._sockets.router, time.monotonic()
        while (elapsed := time.monotonic() - started) < _DRAIN:
            dispatcher.draining |= elapsed > _DRAIN / 10 or not router.poll(0)
            if dispatcher.draining and not (dispatcher.sessions.is_transferring() and router.poll(_LULL * 1000)):
                return
            self._read_requests()
            self._end_turn({}, time.monotonic())

    def _announce(self, announce: Announce) -> None:
        now = time.monotonic()
        announce.pushes.add(self._publisher.announce(announce.name, announce.version, now), now)

    def _newest(self, name: Name) -> WeightsVersion:
        namespace = self._dispatcher.engine.namespaces.get(name[0])
        weights = namespace.find(Weights, name[1]) if namespace else None
        return weights.newest if weights else WeightsVersion(self.config.limits)
