"""TorchRL's prioritized buffer in a Ray actor. Calls are pipelined, and carry NumPy, which Ray does not pickle."""

import itertools
from collections import deque
from typing import Any

import ray

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import Loop
from benchmarks.systems.ray import cluster, prefetched

_INSERTS_AHEAD = 8


@ray.remote(num_cpus=0)
class Table:
    def __init__(self, capacity: int) -> None:
        import torch  # only this process pays for these
        from tensordict import TensorDict
        from torchrl.data import LazyTensorStorage, PrioritizedReplayBuffer

        self._tensor, self._tensor_dict = torch.from_numpy, TensorDict
        self._buffer = PrioritizedReplayBuffer(alpha=w.ALPHA, beta=w.BETA, storage=LazyTensorStorage(capacity))

    def insert(self, batch: w.Batch, priorities: w.Array) -> None:
        tensors = self._tensor_dict({name: self._tensor(column) for name, column in batch.items()}, [len(priorities)])
        self._buffer.update_priority(self._buffer.extend(tensors), self._tensor(priorities))

    def sample(self) -> tuple[w.Batch, w.Array]:
        tensors, info = self._buffer.sample(w.SAMPLE_SIZE, return_info=True)
        return {name: column.numpy() for name, column in tensors.items()}, info["index"].numpy()

    def update(self, ids: w.Array, priorities: w.Array) -> None:
        self._buffer.update_priority(self._tensor(ids), self._tensor(priorities))


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self, table: Any, workload: str) -> None:
        feed, priorities, flying = itertools.cycle(w.batches(workload)), w.priorities(w.INSERT_SIZE), deque[Any]()

        def insert() -> None:
            flying.append(table.insert.remote(next(feed), priorities))
            if len(flying) > _INSERTS_AHEAD:
                ray.get(flying.popleft())

        self._loop = Loop(insert, w.INSERT_SIZE, lambda: ray.get(list(flying)))

    def warm(self) -> None:
        self._loop.warm().drain()

    def rate(self, seconds: float) -> float:
        return self._loop.rate(seconds)


def measure(workload: str, seconds: float) -> systems.Rates:
    with cluster():
        table = Table.remote(w.CAPACITY[workload])
        actors = [Actor.remote(table, workload) for _ in range(w.ACTORS)]
        ray.get([actor.warm.remote() for actor in actors])
        inserts = sum(ray.get([actor.rate.remote(seconds) for actor in actors]))
        samples, priorities = prefetched(table.sample.remote, 2), w.priorities(w.SAMPLE_SIZE)
        learner = Loop(lambda: table.update.remote(next(samples)[1], priorities), w.SAMPLE_SIZE)
        return {"insert": inserts, "sample": learner.warm().rate(seconds)}


if __name__ == "__main__":
    systems.main(measure)
