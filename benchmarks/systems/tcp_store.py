"""torch.distributed.TCPStore, served by another process, holding raw bytes."""

import signal

import numpy as np
from torch.distributed import TCPStore

from benchmarks import systems
from benchmarks.harness.timing import background
from benchmarks.harness.workloads import Array, Batch

_ADDRESS = "127.0.0.1", 29500  # free, as the network namespace is ours alone


class Store:
    """TCPStore does not acknowledge a write, so each is followed by its cheapest round trip."""

    def __init__(self) -> None:
        self._store = TCPStore(*_ADDRESS)

    def __setitem__(self, key: str, value: Array) -> None:
        self._store.set(key, value.tobytes())
        self._store.num_keys()

    def __getitem__(self, key: str) -> Array:
        return np.frombuffer(self._store.get(key), np.float32)

    def set_many(self, values: Batch) -> None:
        self._store.multi_set(list(values), [value.tobytes() for value in values.values()])
        self._store.num_keys()

    def get_many(self, keys: list[str]) -> Batch:
        return {key: np.frombuffer(raw, np.float32) for key, raw in zip(keys, self._store.multi_get(keys), strict=True)}


def serve() -> None:
    # The default libuv server is slower on large values, and did not finish one multi_set of 100 MB in minutes.
    _server = TCPStore(*_ADDRESS, is_master=True, wait_for_workers=False, use_libuv=False)
    signal.pause()


def measure(workload: str, seconds: float) -> systems.Rates:
    with background(serve):
        return systems.store_rates(Store(), seconds)


if __name__ == "__main__":
    systems.main(measure)
