"""Redis over TCP, with hiredis and without persistence, holding raw bytes."""

import subprocess

import numpy as np
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from benchmarks import systems
from benchmarks.harness.workloads import Array, Batch

_HOST, _PORT = "127.0.0.1", 56379  # free, as the network namespace is ours alone


class Store:
    def __init__(self) -> None:
        self._redis = redis.Redis(_HOST, _PORT, retry=Retry(ConstantBackoff(0.1), 100))  # until the server is up

    def __setitem__(self, key: str, value: Array) -> None:
        self._redis.set(key, value.data.cast("B"))

    def __getitem__(self, key: str) -> Array:
        return np.frombuffer(self._redis.get(key), np.float32)

    def set_many(self, values: Batch) -> None:
        self._redis.mset({key: value.data.cast("B") for key, value in values.items()})

    def get_many(self, keys: list[str]) -> Batch:
        return {key: np.frombuffer(raw, np.float32) for key, raw in zip(keys, self._redis.mget(keys), strict=True)}


def measure(workload: str, seconds: float) -> systems.Rates:
    with subprocess.Popen(["redis-server", "--bind", _HOST, "--port", str(_PORT), "--save", ""]) as server:
        try:
            return systems.store_rates(Store(), seconds)
        finally:
            server.kill()


if __name__ == "__main__":
    systems.main(measure)
