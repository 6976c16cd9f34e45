"""faster-fifo, a ring of pickles in shared memory. The consumer reads many at a time, and stacks them."""

import pickle

import faster_fifo

from benchmarks import systems
from benchmarks.harness import workloads as w

_HEADER_BYTES = 8


def produce(items: systems.Items, queue: faster_fifo.Queue) -> None:
    for item in items:
        queue.put(item, timeout=systems.PATIENCE)


def measure(workload: str, seconds: float) -> systems.Rates:
    item_bytes = _HEADER_BYTES + len(pickle.dumps(w.queue_items(workload)[0]))
    queue = faster_fifo.Queue(w.QUEUE_CAPACITY * item_bytes)  # Its only bound is in bytes.

    def take() -> w.Batch:
        items: list[w.Item] = []
        while lacking := w.QUEUE_BATCH - len(items):
            items += queue.get_many(timeout=systems.PATIENCE, max_messages_to_get=lacking)
        return w.stacked(items)

    return systems.queue_rates(workload, take, seconds, produce, queue)


if __name__ == "__main__":
    systems.main(measure)
