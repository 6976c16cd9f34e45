"""How hard the process and its loop work. The loop reports the beginning and the end of each turn."""

import functools
import importlib.metadata
import os
import time
from typing import Any

import psutil

from tensorbroker.protocol import Duty, Meter

_WINDOW = 5.0
_version = functools.cache(importlib.metadata.version)


class LoopStats:
    """Meters of the loop's turns. The loop's thread owns them, and other threads call only `stuck_for`."""

    def __init__(self, lease: float, now: float) -> None:
        self._duty = Duty(now, memory=min(_WINDOW, lease / 6))
        self._turns, self._nanoseconds, self._cpu = Meter(now), Meter(now), Meter(now)
        self._started = self._began = self._window = self._cpu_read = now
        self._cpu_before = time.process_time_ns()
        self._longest = self._longest_before = 0.0  # These are the longest turns of this window and of the last.

    def begin(self, now: float) -> None:
        self._began = now

    def discount(self, seconds: float) -> None:
        """The loop has slept for so long within this turn."""
        self._began += seconds

    def end(self, now: float) -> None:
        self._duty.switch(True, self._began)
        self._duty.switch(False, now)
        self._turns.add(1, now)
        self._nanoseconds.add(int((now - self._began) * 1e9), now)
        if now - self._window >= _WINDOW:
            self._window, self._longest_before, self._longest = now, self._longest, 0.0
        self._longest = max(self._longest, now - self._began)
        if now - self._cpu_read >= 0.1:
            self._read_cpu(now)

    def stuck_for(self, now: float) -> float:
        """The time since a turn began. Even an idle loop turns four times a second."""
        return now - self._began

    def stats(self, now: float) -> dict[str, Any]:
        self._read_cpu(now)
        (busy_seconds, busy), turn_rate = self._duty.read(now), self._turns.rate(now)
        return {
            "version": _version("tensorbroker"),
            "pid": os.getpid(),
            "uptime": now - self._started,
            "rss_bytes": psutil.Process().memory_info().rss,
            "cpu_seconds": time.process_time(),
            "cpu": self._cpu.rate(now) / 1e9,
            "loop": {
                "busy": busy,
                "busy_seconds": busy_seconds,
                "turns": self._turns.total,
                "latency": self._nanoseconds.rate(now) / 1e9 / turn_rate if turn_rate else 0.0,
                "max_latency": max(self._longest, self._longest_before),
            },
        }

    def _read_cpu(self, now: float) -> None:
        self._cpu_read = now
        self._cpu.add(time.process_time_ns() - self._cpu_before - self._cpu.total, now)
