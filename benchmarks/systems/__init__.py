"""One script for each system that is compared, and here the ways in which a script is measured.

python -m benchmarks.systems.NAME WORKLOAD SECONDS RESULT.json
"""

import contextlib
import functools
import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from benchmarks.harness import workloads as w
from benchmarks.harness.timing import SPAWN, Loop, Role, background, processes, results
from benchmarks.harness.workloads import Array, Batch, read_every_page

Rates = dict[str, float]
Items = Iterator[w.Item]

PATIENCE = 120
WARM_CALLS = 100

_VALUE_BYTES = {"64 B": 64, "1 MB": 1_000_000}
_MANY = 100
_WARM_ROUNDS, _WARM_SECONDS = 8, 3


class Store(Protocol):
    """A store of float32 vectors. A write returns once the server has it."""

    def __setitem__(self, key: str, value: Array, /) -> None: ...
    def __getitem__(self, key: str, /) -> Array: ...
    def set_many(self, values: Batch, /) -> None: ...
    def get_many(self, keys: list[str], /) -> Batch: ...


def main(measure: Callable[[str, float], Rates]) -> None:
    workload, seconds, result = sys.argv[1:]
    Path(result).write_text(json.dumps(measure(workload, float(seconds))))


def uses_of(workload: str) -> tuple[str, Mapping[str, w.Use]]:
    """ "small" is the plain use of small items, and "small-uses" every use of them."""
    items, _, every = workload.partition("-")
    return items, w.USES if every else w.PLAIN


def replay_rates(
    actor: Callable[..., Loop],
    learner: Callable[..., Loop],
    seconds: float,
    *arguments: object,
    uses: Mapping[str, w.Use] = w.PLAIN,
    processes: Callable[..., Any] = processes,
) -> Rates:
    """Several actor processes insert together, and one learner process samples and updates priorities.

    Each role is called with `arguments` and the size of its batches.
    """
    rates = {}
    inserting, sampling = (functools.partial(Role, functools.partial(role, *arguments)) for role in (actor, learner))
    with processes([inserting] * w.ACTORS) as actors, processes([sampling]) as learners:
        for name, use in uses.items():
            sides = [("insert", actors, use.insert), *([("sample", learners, use.sample)] if use.sample else [])]
            for turn in [sides] if use.at_once else [[side] for side in sides]:
                for _, start, size in turn:
                    results(start("prepare", size))
                running = {figure_of(figure, name): start("rate", seconds) for figure, start, _ in turn}
                rates |= {figure: sum(results(futures)) for figure, futures in running.items()}
    return rates


def figure_of(side: str, use: str) -> str:
    return f"{side}, {use}" if use else side


def weights_rates(workload: str, deliver: Callable[[Batch, int], object], seconds: float) -> Rates:
    """Rounds a second, where `deliver(model, version)` returns once every subscriber has loaded that version."""
    first, versions = w.model(w.MODELS[workload]), itertools.count(1)
    models = first, {name: tensor + 1 for name, tensor in first.items()}  # every element changes, as in training

    def publish() -> None:
        version = next(versions)
        models[version % 2][w.STAMP].flat[0] = version
        deliver(models[version % 2], version)

    warm_until = time.monotonic() + _WARM_SECONDS
    for _ in range(_WARM_ROUNDS):
        if time.monotonic() < warm_until:
            publish()
    return {"weights": Loop(publish).rate(seconds)}


@contextlib.contextmanager
def subscribers(
    workload: str, follow: Callable[..., Iterator[int]], *arguments: object
) -> Iterator[Callable[[], None]]:
    """Yields a wait until each of several processes has loaded one more version.

    In each, `follow(model, *arguments)` yields 0 once it listens, and then each version that it has put in `model`.
    """
    loaded = SPAWN.Semaphore(0)

    def wait() -> None:
        for _ in range(w.SUBSCRIBERS):
            if not loaded.acquire(timeout=PATIENCE):
                raise TimeoutError("a subscriber has failed")

    with contextlib.ExitStack() as stack:
        for _ in range(w.SUBSCRIBERS):
            stack.enter_context(background(_subscribe, workload, loaded, follow, *arguments))
        wait()
        yield wait


def stream_rates(receive: Callable[[], Array], seconds: float) -> Rates:
    return {"stream": Loop(lambda: read_every_page(receive())).warm(8).rate(seconds)}


@contextlib.contextmanager
def started(function: Callable[..., object], arguments: Sequence[tuple[object, ...]]) -> Iterator[None]:
    """Runs `function(ready, *each)` in a process for each tuple, and begins the block once all have called `ready`."""
    ready = SPAWN.Semaphore(0)
    with contextlib.ExitStack() as stack:
        for each in arguments:
            stack.enter_context(background(_begin, function, ready, *each))
        for _ in arguments:
            if not ready.acquire(timeout=PATIENCE):
                raise TimeoutError("a process has failed to start")
        yield


def queue_rates(
    workload: str, take: Callable[[], Batch], seconds: float, produce: Callable[..., object], queue: object
) -> Rates:
    """Items a second that `take` gets in stacked batches, while several processes run `produce(items, queue)`."""

    def step() -> None:
        assert len(take()["obs"]) == w.QUEUE_BATCH

    keep_freed_memory()
    loop = Loop(step, w.QUEUE_BATCH)
    with started(_produce, [(workload, produce, queue)] * w.ACTORS):
        loop.rate(seconds / 3)  # This fills the pools, and takes whatever was put while the others started.
        return {"stream": loop.rate(seconds)}


def inference_rates(answer: Callable[[], int], seconds: float) -> Rates:
    """Actions a second and their mean batch, where `answer` serves one batch and returns its size."""
    sizes: list[int] = []
    Loop(answer).rate(seconds / 3)
    batches = Loop(lambda: sizes.append(answer())).rate(seconds)
    return {"actions": batches * float(np.mean(sizes)), "batch": float(np.mean(sizes))}


def call_rates(store: Store, other: Store, seconds: float) -> Rates:
    """Single small calls a second. `other` is a second client of the same store, which changes the key."""
    value = np.ones(w.CALL_BYTES // 4, np.float32)
    loops = {"write": Loop(lambda: store.__setitem__("key", value)), "read": Loop(lambda: store["key"])}
    rates = {call: loop.warm(WARM_CALLS).rate(seconds) for call, loop in loops.items()}
    reads, spent, until = 0, 0.0, time.perf_counter() + seconds
    while time.perf_counter() < until:
        value[0] = reads = reads + 1
        other["key"] = value
        start = time.perf_counter()
        found = store["key"]
        spent += time.perf_counter() - start
        assert found[0] == reads, "a read missed the write before it"
    return rates | {"changed read": reads / spent}


def store_rates(store: Store, seconds: float) -> Rates:
    keep_freed_memory()
    return {
        f"{size} {operation}": loop.warm(2).rate(seconds)
        for size, nbytes in _VALUE_BYTES.items()
        for operation, loop in _store_loops(store, np.ones(nbytes // 4, np.float32)).items()
    }


def keep_freed_memory() -> None:
    """Frees a large block. Until glibc has seen one, a peer faults in each value's pages anew.

    This is our client's `expect_large_blocks`, which the peers' environments cannot import.
    """
    np.empty(30 << 20, np.uint8)


def _begin(function: Callable[..., object], ready: Any, *arguments: object) -> None:
    function(ready.release, *arguments)


def _produce(ready: Callable[[], None], workload: str, produce: Callable[..., object], queue: object) -> None:
    keep_freed_memory()
    items = itertools.cycle(w.queue_items(workload))
    ready()
    produce(items, queue)


def _subscribe(workload: str, loaded: Any, follow: Callable[..., Iterator[int]], *arguments: object) -> None:
    model = w.model(w.MODELS[workload])
    model[w.STAMP].flat[0] = 0
    for version in follow(model, *arguments):
        assert model[w.STAMP].flat[0] == version
        loaded.release()


def _store_loops(store: Store, value: Array) -> dict[str, Loop]:
    keys = [f"key {index}" for index in range(_MANY)]
    values = {key: value.copy() for key in keys}
    return {
        "writes, singly": Loop(lambda: store.__setitem__("key", value)),
        "reads, singly": Loop(lambda: read_every_page(store["key"])),
        f"writes, {_MANY} at a time": Loop(lambda: store.set_many(values), _MANY),
        f"reads, {_MANY} at a time": Loop(lambda: list(map(read_every_page, store.get_many(keys).values())), _MANY),
    }
