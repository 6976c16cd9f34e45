"""TorchRL's SliceSampler over a full buffer in the learner's own process, so that nothing is sent anywhere.

Nothing is added while it samples, which lets it keep the episodes' bounds from one sample to the next.
"""

import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import Loop


def measure(workload: str, seconds: float) -> systems.Rates:
    systems.keep_freed_memory()
    torch.set_num_threads(1)
    capacity, sampler = (
        w.STEP_CAPACITY[workload],
        SliceSampler(slice_len=w.LENGTH, cache_values=True, traj_key="episode"),
    )
    buffer = ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=sampler, batch_size=w.WINDOWS * w.LENGTH)
    fields = {name: torch.from_numpy(column) for name, column in w.episode(workload).items()}
    for numbers in torch.arange(capacity // w.EPISODE).repeat_interleave(w.EPISODE).split(w.EPISODE):
        buffer.extend(TensorDict(fields | {"episode": numbers}, [w.EPISODE]))
    assert (len(buffer), len(buffer.sample())) == (capacity, w.WINDOWS * w.LENGTH)
    return {"sample": Loop(buffer.sample, w.WINDOWS).warm(8).rate(seconds)}


if __name__ == "__main__":
    systems.main(measure)
