"""A broker's process from start to stop: its pid file, its log, and whatever may ask it to stop."""

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tensorbroker import _posix
from tensorbroker._errors import Error, log
from tensorbroker.cli import pidfile
from tensorbroker.cli.logs import logging_to
from tensorbroker.config.options import Config
from tensorbroker.config.sources import Setup

if TYPE_CHECKING:
    from tensorbroker.server.event_loop import EventLoop

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
_POLL_SECONDS = 0.2  # This is how often the broker looks for a request from `tensorbroker stop`.


def make_service(config: Config) -> "EventLoop":
    """Binds the sockets of a relay or a broker, and imports only the one that is needed."""
    if config.upstream is not None:
        from tensorbroker.relay.server import Relay

        return Relay(config)
    from tensorbroker.server.broker import Server

    return Server(config)


class Lifecycle:
    """The main thread serves. Reasons to stop pass through a queue to a second thread, which stops the service."""

    def __init__(self, setup: Setup, *, systemd: str | None = None) -> None:
        """`systemd` is the socket that is told of readiness."""
        self._setup, self._systemd = setup, systemd
        self._announced = threading.Event()
        self._reasons: queue.SimpleQueue[str] = queue.SimpleQueue()

    def stop(self, reason: str) -> None:
        """Safe in a signal handler, since another thread does the work."""
        self._reasons.put(reason)

    def run(self, ready: Callable[[Config], None]) -> None:
        config = self._setup.config
        with (
            pidfile.holding(config.pid_file) if config.pid_file else contextlib.nullcontext(),
            logging_to(config.log_file, config.log_format, config.log_level),
        ):
            for warning in self._setup.warnings:
                log.warning("%s", warning)
            try:
                service = make_service(config)
                service.run(lambda bound: self._started(service, bound, ready))
            except Error as error:
                # Whoever awaits the start prints the error, which standard error must not show twice.
                if config.log_file or self._announced.is_set():
                    log.error("%s", error)
                raise
            except Exception as error:
                log.exception("the broker failed")
                raise Error(f"the broker failed: {error!r}") from None
            log.info("stopped")

    def _started(self, service: "EventLoop", config: Config, ready: Callable[[Config], None]) -> None:
        for number in _SIGNALS:
            signal.signal(number, lambda number, _: self.stop(signal.Signals(number).name))
        threading.Thread(target=self._watch, args=(service,), name="tensorbroker-stop", daemon=True).start()
        ready(config)
        log.info(
            "started as pid %d: bind %s, pub %s, http %s, max_memory %s bytes",
            *(os.getpid(), config.bind.url(), config.pub.url(), config.http.url("http"), f"{config.max_memory:,}"),
        )
        self._notify("READY=1")
        self._announced.set()

    def _watch(self, service: "EventLoop") -> None:
        self._announced.wait()
        try:
            log.info("stopping: %s", self._reason(self._setup.config.pid_file))
            self._notify("STOPPING=1")
        finally:
            service.stop()

    def _reason(self, pid_file: Path | None) -> str:
        while not (pid_file and pidfile.is_asked_to_stop(pid_file)):
            with contextlib.suppress(queue.Empty):
                return self._reasons.get(timeout=_POLL_SECONDS if pid_file else None)
        return "asked by `tensorbroker stop`"

    def _notify(self, state: str) -> None:
        if self._systemd:
            try:
                _posix.send_datagram(self._systemd, state.encode())
            except OSError as error:
                log.warning("cannot tell systemd %s at $NOTIFY_SOCKET: %s", state, error)
