"""Ray's object store. An actor returns large items several calls ahead; weights are put once, for all to map."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import ray

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import Start


@contextlib.contextmanager
def cluster() -> Iterator[None]:
    ray.init(address="local", include_dashboard=False, log_to_driver=False, _node_ip_address="127.0.0.1")
    try:
        yield
    finally:
        ray.shutdown()


@ray.remote(num_cpus=0)
class Holder:
    def __init__(self, make: Callable[[], object]) -> None:
        self._held = make()

    def call(self, method: str, *arguments: object) -> Any:
        return getattr(self._held, method)(*arguments)


@contextlib.contextmanager
def processes(makers: Sequence[Callable[[], object]]) -> Iterator[Start]:
    """As the harness's, of Ray actors."""
    holders = [Holder.remote(make) for make in makers]
    ray.get([holder.__ray_ready__.remote() for holder in holders])
    yield lambda *call: [holder.call.remote(*call).future() for holder in holders]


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


@ray.remote(num_cpus=0)
class Subscriber:
    def __init__(self, workload: str) -> None:
        self._model = w.model(w.MODELS[workload])

    def load(self, model: w.Batch) -> float:
        for name, tensor in model.items():
            np.copyto(self._model[name], tensor)
        return float(self._model[w.STAMP].flat[0])


def weights_rates(workload: str, seconds: float) -> systems.Rates:
    subscribers = [Subscriber.remote(workload) for _ in range(w.SUBSCRIBERS)]
    ray.get([subscriber.__ray_ready__.remote() for subscriber in subscribers])

    def deliver(model: w.Batch, version: int) -> None:
        stored = ray.put(model)
        assert set(ray.get([subscriber.load.remote(stored) for subscriber in subscribers])) == {version}

    return systems.weights_rates(workload, deliver, seconds)


def measure(workload: str, seconds: float) -> systems.Rates:
    with cluster():
        if workload in w.MODELS:
            return weights_rates(workload, seconds)
        producer = Producer.remote()
        return systems.stream_rates(prefetched(producer.produce.remote, w.VIDEO_AHEAD).__next__, seconds)


if __name__ == "__main__":
    systems.main(measure)
