"""One script for each system that is compared, and here the three ways in which a script is measured.

python -m benchmarks.systems.NAME WORKLOAD SECONDS RESULT.json
"""

import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from benchmarks.harness.timing import Loop, crew, results
from benchmarks.harness.workloads import ACTORS, Array, Batch, read_every_page

Rates = dict[str, float]

_VALUE_BYTES = {"64 B": 64, "1 MB": 1_000_000}
_MANY = 100


class Store(Protocol):
    """A store of float32 vectors. A write returns once the server has it."""

    def __setitem__(self, key: str, value: Array, /) -> None: ...
    def __getitem__(self, key: str, /) -> Array: ...
    def set_many(self, values: Batch, /) -> None: ...
    def get_many(self, keys: list[str], /) -> Batch: ...


def main(measure: Callable[[str, float], Rates]) -> None:
    workload, seconds, result = sys.argv[1:]
    Path(result).write_text(json.dumps(measure(workload, float(seconds))))


def replay_rates(actor: Callable[..., Loop], learner: Callable[..., Loop], seconds: float, *arguments: object) -> Rates:
    """Several actor processes insert together; then one learner process samples, and updates priorities."""
    rates = {}
    for figure, role, processes in ("insert", actor, ACTORS), ("sample", learner, 1):
        with crew([functools.partial(role, *arguments)] * processes) as start:
            rates[figure] = sum(results(start("rate", seconds)))
    return rates


def stream_rates(receive: Callable[[], Array], seconds: float) -> Rates:
    return {"stream": Loop(lambda: read_every_page(receive())).warm(8).rate(seconds)}


def store_rates(store: Store, seconds: float) -> Rates:
    return {
        f"{size} {operation}": loop.warm(2).rate(seconds)
        for size, nbytes in _VALUE_BYTES.items()
        for operation, loop in _store_loops(store, np.ones(nbytes // 4, np.float32)).items()
    }


def _store_loops(store: Store, value: Array) -> dict[str, Loop]:
    keys = [f"key {index}" for index in range(_MANY)]
    values = {key: value.copy() for key in keys}
    return {
        "writes, singly": Loop(lambda: store.__setitem__("key", value)),
        "reads, singly": Loop(lambda: read_every_page(store["key"])),
        f"writes, {_MANY} at a time": Loop(lambda: store.set_many(values), _MANY),
        f"reads, {_MANY} at a time": Loop(lambda: list(map(read_every_page, store.get_many(keys).values())), _MANY),
    }
