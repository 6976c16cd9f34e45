"""Rates, and processes to measure them in."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, NamedTuple

SPAWN = multiprocessing.get_context("spawn")

Start = Callable[..., list[Future[Any]]]

_resident: Any = None  # the object that this process was started to hold


class Loop(NamedTuple):
    """A step that handles `items` items, and a wait for whatever the steps have left in flight."""

    step: Callable[[], object]
    items: int = 1
    drain: Callable[[], object] = lambda: None

    def warm(self, steps: int = 1) -> "Loop":
        for _ in range(steps):
            self.step()
        return self

    def rate(self, seconds: float) -> float:
        """Items a second, the last wait included."""
        steps, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            self.step()
            steps += 1
        self.drain()
        return steps * self.items / (time.perf_counter() - start)


class Role:
    """Runs one loop after another, so that a process is started once for them all."""

    def __init__(self, make: Callable[[int], Loop]) -> None:
        self._make = make

    def prepare(self, size: int) -> None:
        self._loop = self._make(size)

    def rate(self, seconds: float) -> float:
        return self._loop.rate(seconds)


@contextlib.contextmanager
def processes(makers: Sequence[Callable[[], object]]) -> Iterator[Start]:
    """Makes each object in a fresh process. Yields a function that starts a named method of them all at once."""
    with contextlib.ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, SPAWN, _make, (make,))) for make in makers]

        def start(method: str, *arguments: object) -> list[Future[Any]]:
            return [pool.submit(_call, method, *arguments) for pool in pools]

        results([pool.submit(int) for pool in pools])  # all are made
        yield start


def results(futures: Sequence[Future[Any]]) -> list[Any]:
    return [future.result() for future in futures]


@contextlib.contextmanager
def background(function: Callable[..., object], *arguments: object) -> Iterator[None]:
    """Runs a function in another process for as long as the block lasts."""
    process = SPAWN.Process(target=function, args=arguments, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def _make(make: Callable[[], object]) -> None:
    global _resident
    _resident = make()


def _call(method: str, *arguments: object) -> Any:
    return getattr(_resident, method)(*arguments)
