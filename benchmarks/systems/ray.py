"""Ray's object store: an actor returns large items, several calls ahead of the consumer."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import ray

from benchmarks import systems
from benchmarks.harness import workloads as w


@contextlib.contextmanager
def cluster() -> Iterator[None]:
    ray.init(address="local", include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    try:
        yield
    finally:
        ray.shutdown()


def prefetched(request: Callable[[], Any], ahead: int) -> Iterator[Any]:
    """The results of a remote call, made over and over with `ahead` of them in flight."""
    flying = deque(request() for _ in range(ahead))
    while True:
        yield ray.get(flying.popleft())
        flying.append(request())


@ray.remote(num_cpus=0)
class Producer:
    def __init__(self) -> None:
        self._item = np.ones(w.VIDEO_SHAPE, np.float32)

    def produce(self) -> w.Array:
        return self._item


def measure(workload: str, seconds: float) -> systems.Rates:
    with cluster():
        producer = Producer.remote()
        return systems.stream_rates(prefetched(producer.produce.remote, w.VIDEO_AHEAD).__next__, seconds)


if __name__ == "__main__":
    systems.main(measure)
