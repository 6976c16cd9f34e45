"""What the generator's processes do. Each connects when it is made, and makes its part of the load when called."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import tensorbroker as tb
from tensorbroker.cli.bench import data
from tensorbroker.cli.bench.plan import BATCH_SIZE, PATIENCE, TABLE, WEIGHTS, LoadPlan, paced

Connect = Callable[..., tb.Client]


@dataclass
class Measurements:
    inserts: list[float] = field(default_factory=list)  # Each is the seconds from a call to its acknowledgement.
    batches: list[float] = field(default_factory=list)  # Each is the seconds waited for a batch.
    loads: int = 0

    def __add__(self, other: "Measurements") -> "Measurements":
        return Measurements(self.inserts + other.inserts, self.batches + other.batches, self.loads + other.loads)


class SimulatedActors:
    """One process's share of the actors, each with a connection and a thread. They share one copy of the weights."""

    def __init__(self, plan: LoadPlan, connect: Connect, process: int) -> None:
        self._plan = plan
        numbers = range(process, plan.connections, plan.processes)
        clients = [connect(name=f"bench actor {number}") for number in numbers]
        self._actors = [_Actor(plan, client, number) for client, number in zip(clients, numbers, strict=True)]
        self._model = data.model(plan.weights_mb)
        self._subscriber = clients[0].weights(WEIGHTS).subscribe() if plan.versions else None

    def __call__(self) -> Measurements:
        start = time.monotonic()
        with ThreadPoolExecutor(len(self._actors) + 1) as threads:
            # This starts first, since starting hundreds of threads takes seconds.
            following = threads.submit(self._follow_weights)
            results = threads.map(lambda actor: actor.run(start), self._actors)
            return sum(results, following.result())

    def _follow_weights(self) -> Measurements:
        measured = Measurements()
        while self._subscriber is not None and self._subscriber.version != self._plan.versions:
            self._subscriber.load_into(self._model, wait=True, timeout=PATIENCE)
            measured.loads += 1
        return measured


class _Actor:
    def __init__(self, plan: LoadPlan, client: tb.Client, number: int) -> None:
        self._plan, self._phase = plan, number / plan.connections
        self._source = data.transitions(plan.data, number, plan.connections)
        self._replay = client.replay(TABLE)
        len(self._replay)  # This call waits for the connection.

    def run(self, start: float) -> Measurements:
        plan, measured = self._plan, Measurements()
        for _ in paced(start, plan.seconds, plan.connections * plan.insert_size / plan.rate, self._phase):
            batch, priorities = self._source.take(plan.insert_size), data.priorities(plan.insert_size)
            called = time.perf_counter()
            self._replay.insert(batch, priorities, timeout=PATIENCE)
            self._replay.flush(timeout=PATIENCE)
            measured.inserts.append(time.perf_counter() - called)
        return measured


class SimulatedLearner:
    """Takes prefetched batches at a steady pace, and gives each new priorities."""

    def __init__(self, plan: LoadPlan, connect: Connect) -> None:
        self._plan = plan
        self._replay = connect(name="bench learner").replay(TABLE)
        len(self._replay)

    def __call__(self) -> Measurements:
        start, measured = time.monotonic(), Measurements()
        samples = self._replay.batches(BATCH_SIZE, timeout=PATIENCE)
        for _ in paced(start, self._plan.seconds, 1 / self._plan.batches):
            asked = time.perf_counter()
            sample = next(samples)
            measured.batches.append(time.perf_counter() - asked)
            self._replay.update_priorities(sample.ids, data.priorities(BATCH_SIZE))
        self._replay.flush(timeout=PATIENCE)
        return measured
