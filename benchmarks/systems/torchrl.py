"""TorchRL's prioritized buffer in a Ray actor. Calls are pipelined, and carry NumPy, which Ray does not pickle."""

import itertools
from collections import deque
from typing import Any

import ray

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import Loop
from benchmarks.systems.ray import cluster, prefetched, processes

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

    def sample(self, size: int) -> tuple[w.Batch, w.Array]:
        tensors, info = self._buffer.sample(size, return_info=True)
        return {name: column.numpy() for name, column in tensors.items()}, info["index"].numpy()

    def update(self, ids: w.Array, priorities: w.Array) -> None:
        self._buffer.update_priority(self._tensor(ids), self._tensor(priorities))


def actor(table: Any, workload: str, size: int) -> Loop:
    feed, priorities, flying = itertools.cycle(w.batches(workload, size)), w.priorities(size), deque[Any]()

    def insert() -> None:
        flying.append(table.insert.remote(next(feed), priorities))
        if len(flying) > _INSERTS_AHEAD:
            ray.get(flying.popleft())

    loop = Loop(insert, size, lambda: ray.get(list(flying))).warm()
    loop.drain()
    return loop


def learner(table: Any, workload: str, size: int) -> Loop:
    samples, priorities = prefetched(lambda: table.sample.remote(size), 2), w.priorities(size)
    return Loop(lambda: table.update.remote(next(samples)[1], priorities), size).warm()


def measure(workload: str, seconds: float) -> systems.Rates:
    workload, uses = systems.uses_of(workload)
    with cluster():
        table = Table.remote(w.CAPACITY[workload])
        return systems.replay_rates(actor, learner, seconds, table, workload, uses=uses, processes=processes)


if __name__ == "__main__":
    systems.main(measure)
