"""What an item costs a shard as shards are added, and what that projects to for up to 100,000 actors.

One process inserts small transitions in batches of 50, each a message of its own as a slow actor's is, and then draws
batches of 512 and updates their priorities. The figures are CPU time, of the busiest shard over the items that it
handled, so they hold on a machine with fewer cores than shards. A heartbeat's cost comes from 50 idle clients with a
short lease.

The projection adds those costs up, and was not run. Every actor makes 100 transitions a second and is connected to
every shard; the learners draw 400 batches a second in all. A batch costs each shard a fixed part and a part for each
item, which are fitted to the runs with several shards. Weights are left out: they need relays long before.
"""

import contextlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import tensorbroker as tb
from benchmarks.harness import workloads as w
from benchmarks.harness.figures import Effort, Row
from tensorbroker._limits import Limits
from tensorbroker.protocol.settings import MOST_SHARDS

_ACTORS = 100, 1000, 10_000, 30_000, 100_000
_ACTOR_RATE, _BATCH_RATE = 100, 400
_HEARTBEAT = 10.0  # seconds, at the default lease
_USABLE = 0.8  # of a core
_LINK = 10e9 / 8  # bytes a second
_ITEMS_PER_SHARD = 100_000


class Costs(NamedTuple):
    """Seconds of CPU."""

    insert: float  # of a shard, for each item that it took
    sample: float  # of a shard, for each item that it served, with its update
    learner: float  # for a batch


def run(effort: Effort) -> Iterator[Row]:
    counts, steps = effort.pick(((1, 2, 4, 8), 4000), quick=((1, 2, 3), 24))
    costs = {}
    for shards in counts:
        runs = [_measure(shards, steps) for _ in range(effort.runs)]
        costs[shards] = cost = Costs(*map(statistics.median, zip(*runs, strict=True)))
        yield Row(
            f"CPU of a shard, one of {shards}",
            f"{cost.insert * 1e6:.2f} µs an item inserted, {cost.sample * 1e6:.2f} µs an item sampled and updated; "
            f"the learner's, {cost.learner * 1e3:.2f} ms a batch",
        )
    heartbeat = _heartbeat(*effort.pick((50, 10.0), quick=(5, 0.4)))
    yield Row("CPU of a shard for a heartbeat", f"{heartbeat * 1e6:.0f} µs")
    for actors in _ACTORS:
        yield Row(f"projection, not run: {actors:,} actors", _project(actors, costs, heartbeat))


def _measure(shards: int, steps: int) -> Costs:
    with contextlib.ExitStack() as stack:
        addresses = [stack.enter_context(tb.serve()).address for _ in range(shards)]
        watchers = [stack.enter_context(tb.connect(address)) for address in addresses]
        client = stack.enter_context(tb.connect(addresses, shm=False))
        replay = client.replay("table", capacity=shards * _ITEMS_PER_SHARD, alpha=w.ALPHA)
        batch, priorities = w.batches("small")[0], w.priorities(w.SAMPLE_SIZE)
        copies = shards * _ITEMS_PER_SHARD // w.INSERT_SIZE  # a full table touches no page for the first time
        replay.insert({name: np.concatenate([column] * copies) for name, column in batch.items()})

        def insert() -> None:
            for _ in range(steps):
                replay.insert(batch, priorities[: w.INSERT_SIZE])
                replay.flush()

        def sample() -> None:
            with replay.batches(w.SAMPLE_SIZE) as batches:
                for drawn in itertools.islice(batches, steps // 2):
                    replay.update_priorities(drawn.ids, priorities)
            replay.flush()

        replay.flush()
        inserting, began = _per_item(watchers, insert, "inserts"), time.process_time()
        sampling = _per_item(watchers, sample, "updates")
        return Costs(inserting, sampling, (time.process_time() - began) / (steps // 2))


def _per_item(watchers: list[tb.Client], work: Callable[[], None], counter: str) -> float:
    def read() -> w.Array:
        figures = [watcher.stats() for watcher in watchers]
        tables = [next(iter(stats["namespaces"].values()))["replay"]["table"] for stats in figures]
        return np.array([[stats["broker"]["cpu_seconds"] for stats in figures], [table[counter] for table in tables]])

    before = read()
    work()
    cpu, items = read() - before
    return float((cpu / items).max())


def _heartbeat(clients: int, seconds: float) -> float:
    lease = 0.6
    with tb.serve(lease=lease) as broker, contextlib.ExitStack() as stack:
        crowd = [stack.enter_context(tb.connect(broker.address, shm=False)) for _ in range(clients)]
        before = [client.stats()["broker"]["cpu_seconds"] for client in crowd][-1]
        time.sleep(seconds)
        return float(crowd[0].stats()["broker"]["cpu_seconds"] - before) / (clients * seconds / (lease / 3))


def _project(actors: int, costs: dict[int, Costs], heartbeat: float) -> str:
    """The fewest shards that would do, and which of their limits is nearest."""
    sharded = {shards: cost for shards, cost in costs.items() if shards > 1}
    parts = [w.SAMPLE_SIZE / shards for shards in sharded]
    per_item, fixed = np.polyfit(parts, np.multiply(parts, [cost.sample for cost in sharded.values()]), 1).clip(0)
    item_bytes = sum(column[0].nbytes for column in w.batches("small")[0].values())
    for shards in range(1, MOST_SHARDS + 1):
        inserted, sampled = actors * _ACTOR_RATE / shards, _BATCH_RATE * w.SAMPLE_SIZE / shards
        cores = {
            "inserts": inserted * (max(cost.insert for cost in sharded.values()) if shards > 1 else costs[1].insert),
            "samples": sampled * per_item + _BATCH_RATE * fixed if shards > 1 else sampled * costs[1].sample,
            "heartbeats": actors / _HEARTBEAT * heartbeat,
        }
        if (load := sum(cores.values())) <= _USABLE:
            break
    nearest = {
        f"a shard's core, mostly with {max(cores, key=cores.__getitem__)}": load,
        "a shard's 10 Gbit/s link": max(inserted, sampled) * item_bytes / _LINK,
        f"a shard's default limit of {Limits().clients:,} clients": actors / Limits().clients,
    }
    verdict = f"{shards} needed" if load <= _USABLE else f"{MOST_SHARDS} are too few"
    split = ", ".join(f"{name} {share:.0%}" for name, share in cores.items())
    first = max(nearest, key=nearest.__getitem__)
    return f"shards: {verdict}, each at {load:.0%} of a core ({split}); first to saturate: {first}"
