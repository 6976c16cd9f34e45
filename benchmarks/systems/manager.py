"""A dict in a multiprocessing manager, given bulk methods so that many keys take it one round trip too."""

from multiprocessing.managers import BaseManager

from benchmarks import systems
from benchmarks.harness.timing import SPAWN
from benchmarks.harness.workloads import Array, Batch


class Store(dict[str, Array]):
    set_many = dict.update

    def get_many(self, keys: list[str]) -> Batch:
        return {key: self[key] for key in keys}


class Manager(BaseManager):
    pass


Manager.register("dict", Store, exposed=("__setitem__", "__getitem__", "set_many", "get_many"))


def measure(workload: str, seconds: float) -> systems.Rates:
    with Manager(ctx=SPAWN) as manager:
        return systems.store_rates(manager.dict(), seconds)


if __name__ == "__main__":
    systems.main(measure)
