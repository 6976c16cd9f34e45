"""multiprocessing.Queue. Each item is pickled into a pipe, and the consumer stacks them."""

from multiprocessing.queues import Queue

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import SPAWN


def produce(items: systems.Items, queue: "Queue[w.Item]") -> None:
    for item in items:
        queue.put(item)


def measure(workload: str, seconds: float) -> systems.Rates:
    queue = SPAWN.Queue(w.QUEUE_CAPACITY)

    def take() -> w.Batch:
        return w.stacked([queue.get() for _ in range(w.QUEUE_BATCH)])

    return systems.queue_rates(workload, take, seconds, produce, queue)


if __name__ == "__main__":
    systems.main(measure)
