"""Redis over TCP, with hiredis and without persistence, holding raw bytes.

Weights are written, announced on a channel, and read by every subscriber. The first argument is their format.
"""

import functools
import json
import subprocess
import sys
from collections.abc import Iterator

import numpy as np
import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from benchmarks import systems
from benchmarks.harness.workloads import MODELS, Array, Batch

_HOST, _PORT = "127.0.0.1", 56379  # free, as the network namespace is ours alone
_READ_BYTES = 1 << 18
_REQUEST_BYTES = 5_000_000  # larger values, and larger replies, cost both ends fresh pages each time


def connect() -> redis.Redis:
    until_it_is_up = Retry(ConstantBackoff(0.1), 100)
    return redis.Redis(_HOST, _PORT, retry=until_it_is_up, socket_timeout=None, socket_read_size=_READ_BYTES)


class Store:
    def __init__(self) -> None:
        self._redis = connect()

    def __setitem__(self, key: str, value: Array) -> None:
        self._redis.set(key, value.data.cast("B"))

    def __getitem__(self, key: str) -> Array:
        return np.frombuffer(self._redis.get(key), np.float32)

    def set_many(self, values: Batch) -> None:
        self._redis.mset({key: value.data.cast("B") for key, value in values.items()})

    def get_many(self, keys: list[str]) -> Batch:
        return {key: np.frombuffer(raw, np.float32) for key, raw in zip(keys, self._redis.mget(keys), strict=True)}


class Tensors(Store):
    """A key for each tensor, a few MB to a request: the fastest way that we found.

    Keys are overwritten, which is safe only because each round waits for every subscriber.
    """

    def write(self, model: Batch) -> None:
        for names in _requests(model):
            self.set_many({name: model[name] for name in names})

    def read(self, model: Batch) -> None:
        for names in _requests(model):
            for name, flat in self.get_many(names).items():
                model[name].reshape(-1)[:] = flat


class OneValue(Store):
    """The whole model under one key, so that a version is whole with no further care."""

    def write(self, model: Batch) -> None:
        self._redis.set("model", b"".join(model.values()))

    def read(self, model: Batch) -> None:
        flat = self["model"]
        for tensor in model.values():
            tensor.reshape(-1)[:], flat = flat[: tensor.size], flat[tensor.size :]


class Json(Store):
    def write(self, model: Batch) -> None:
        self._redis.set("model", json.dumps({name: tensor.tolist() for name, tensor in model.items()}))

    def read(self, model: Batch) -> None:
        for name, values in json.loads(self._redis.get("model")).items():
            model[name][...] = values


_FORMATS = {"tensors": Tensors, "value": OneValue, "json": Json}


def follow(model: Batch, form: str) -> Iterator[int]:
    store, notices = _FORMATS[form](), connect().pubsub()
    notices.subscribe("versions")
    for notice in notices.listen():
        if notice["type"] == "subscribe":
            yield 0
        else:
            store.read(model)
            yield int(notice["data"])


def weights_rates(form: str, workload: str, seconds: float) -> systems.Rates:
    store, herald = _FORMATS[form](), connect()
    with systems.subscribers(workload, follow, form) as wait:

        def deliver(model: Batch, version: int) -> None:
            store.write(model)
            herald.publish("versions", version)
            wait()

        return systems.weights_rates(workload, deliver, seconds)


def measure(form: str, workload: str, seconds: float) -> systems.Rates:
    with subprocess.Popen(["redis-server", "--bind", _HOST, "--port", str(_PORT), "--save", ""]) as server:
        try:
            if workload in MODELS:
                return weights_rates(form, workload, seconds)
            if workload == "calls":
                return systems.call_rates(Store(), Store(), seconds)
            return systems.store_rates(Store(), seconds)
        finally:
            server.kill()


def _requests(model: Batch) -> Iterator[list[str]]:
    names, size = [], 0
    for name, tensor in model.items():
        if names and size + tensor.nbytes > _REQUEST_BYTES:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensor.nbytes
    yield names


if __name__ == "__main__":
    systems.main(functools.partial(measure, sys.argv.pop(1)))
