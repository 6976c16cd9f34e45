"""torch.multiprocessing.Queue. Each item is a fresh tensor in shared memory, of which only a handle is sent."""

import torch
import torch.multiprocessing

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import SPAWN, background


def produce(queue: "torch.multiprocessing.Queue[torch.Tensor]") -> None:
    item = torch.ones(w.VIDEO_SHAPE)
    while True:
        queue.put(torch.empty_like(item).share_memory_().copy_(item))


def measure(workload: str, seconds: float) -> systems.Rates:
    queue = SPAWN.Queue(w.VIDEO_AHEAD)  # importing torch.multiprocessing has taught it to share tensors
    with background(produce, queue):
        return systems.stream_rates(lambda: queue.get().numpy(), seconds)


if __name__ == "__main__":
    systems.main(measure)
