"""A broker's process from start to stop: its pid file, its log, and whatever may ask it to stop."""

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Callable
from pathlib import Path

from tensorbroker import _posix
from tensorbroker._errors import Error
from tensorbroker.cli import pidfile
from tensorbroker.cli.logs import log, logging_to
from tensorbroker.cli.service import Service, make_service
from tensorbroker.config.options import Config
from tensorbroker.config.sources import Setup

_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGBREAK") if hasattr(signal, name)]
_POLL = 0.2  # seconds between looks for a request from `tensorbroker stop`


class Lifecycle:
    def __init__(self, setup: Setup, *, systemd: str | None = None) -> None:
        """`systemd` is the socket that is told of readiness."""
        self._setup, self._systemd = setup, systemd
        self._announced = threading.Event()
        self._reasons: queue.SimpleQueue[str] = queue.SimpleQueue()

    def stop(self, reason: str) -> None:
        """Safe in a signal handler, since another thread does the work."""
        self._reasons.put(reason)

    def run(self, ready: Callable[[Config], None]) -> None:
        setup = self._setup
        with (
            pidfile.holding(setup.pid_file) if setup.pid_file else contextlib.nullcontext(),
            logging_to(setup.log_file, setup.log_format, setup.log_level),
        ):
            for warning in setup.warnings:
                log.warning("%s", warning)
            try:
                service = make_service(setup.config)
                service.run(lambda config: self._started(service, config, ready))
            except Error as error:
                if setup.log_file or self._announced.is_set():  # else whoever awaits the start shows it there too
                    log.error("%s", error)
                raise
            except Exception as error:
                log.exception("the broker failed")
                raise Error(f"the broker failed: {error!r}") from None
            log.info("stopped")

    def _started(self, service: Service, config: Config, ready: Callable[[Config], None]) -> None:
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

    def _watch(self, service: Service) -> None:
        self._announced.wait()
        try:
            log.info("stopping: %s", self._reason(self._setup.pid_file))
            self._notify("STOPPING=1")
        finally:
            service.stop()

    def _reason(self, pid_file: Path | None) -> str:
        while not (pid_file and pidfile.is_asked_to_stop(pid_file)):
            with contextlib.suppress(queue.Empty):
                return self._reasons.get(timeout=_POLL if pid_file else None)
        return "asked by `tensorbroker stop`"

    def _notify(self, state: str) -> None:
        if self._systemd:
            try:
                _posix.send_datagram(self._systemd, state.encode())
            except OSError as error:
                log.warning("cannot tell systemd %s at $NOTIFY_SOCKET: %s", state, error)
