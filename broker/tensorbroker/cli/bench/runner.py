"""One run: sets the table up, starts the processes, publishes weights, watches the broker, and cleans up."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

import tensorbroker as tb
from tensorbroker.cli.bench import data
from tensorbroker.cli.bench.plan import PATIENCE, PUBLISH_SECONDS, TABLE, WEIGHTS, LoadPlan
from tensorbroker.cli.bench.processes import Processes
from tensorbroker.cli.bench.report import Reading, summarize
from tensorbroker.cli.bench.roles import Connect, SimulatedActors, SimulatedLearner

_READING_SECONDS = 1.0
_PARTING_SECONDS = 2.0


def run_load(plan: LoadPlan, connect: Connect, namespace: str) -> dict[str, Any]:
    source = data.transitions(plan.data, 0, 1)
    like = {name: column[0, ...] for name, column in source.take(1).items()}
    with connect(name="bench") as client, _emptied(client, namespace), contextlib.closing(Processes()) as processes:
        len(client.replay(TABLE, capacity=plan.capacity, like=like, alpha=0.6, **source.settings))
        for process in range(plan.processes):
            processes.add(functools.partial(SimulatedActors, plan, connect, process))
        if plan.batches:
            processes.add(functools.partial(SimulatedLearner, plan, connect))
        processes.await_ready()
        readings = list(_watch(plan, client, namespace, processes))
    return summarize(plan, processes.measured, readings)


def _watch(plan: LoadPlan, client: tb.Client, namespace: str, processes: Processes) -> Iterator[Reading]:
    """Runs the load. Yields the broker's figures just before it, every second, and once all is acknowledged."""
    weights, model, version = client.weights(WEIGHTS), data.model(plan.weights_mb), 0
    first = Reading.of(client.stats(), namespace)
    yield first
    start, done = time.monotonic(), False
    processes.start()
    while not done or time.monotonic() < start + plan.seconds:
        elapsed = time.monotonic() - start
        if version < plan.versions and elapsed >= version * PUBLISH_SECONDS:
            version = weights.publish(model, version=version + 1, timeout=PATIENCE)
        pause = _READING_SECONDS - (time.monotonic() - start) % _READING_SECONDS
        if done:
            time.sleep(max(min(pause, plan.seconds - elapsed), 0))
        done = processes.collect(pause)
        yield Reading.of(client.stats(), namespace, since=first)


@contextlib.contextmanager
def _emptied(client: tb.Client, namespace: str) -> Iterator[None]:
    """Empties the namespace on the way out, once no request of a killed process can follow and fill it again."""
    client.stats()  # An unreachable broker fails here, and is not waited for again below.
    try:
        yield
    finally:
        give_up = time.monotonic() + _PARTING_SECONDS
        while time.monotonic() < give_up and sum(c["namespace"] == namespace for c in client.stats()["clients"]) > 1:
            time.sleep(0.02)
        client.reset()
