"""The TorchRL buffer beside TorchRL's own, which is in the caller's process.

Both are uniform and full, with the steps that a collector makes of four Pendulums. Each call is of 256 steps. Windows
are of 8 steps, which TorchRL cuts with a `SliceSampler` that caches its trajectories between writes. The ratio is ours
over TorchRL's, and has no target.
"""

import importlib.util
import statistics
from collections.abc import Iterator
from typing import Any

import tensorbroker as tb
from benchmarks.harness.figures import Effort, Row, Skipped, per_second, spread
from benchmarks.harness.timing import Loop

_CAPACITY, _STEPS, _LENGTH = 100_000, 256, 8


def run(effort: Effort) -> Iterator[Row]:
    if not importlib.util.find_spec("torchrl"):
        raise Skipped("TorchRL is not installed")
    import torch
    from torchrl import collectors, data, envs

    from tensorbroker.torchrl import ReplayBuffer

    torch.set_num_threads(1)
    env = envs.SerialEnv(4, lambda: envs.GymEnv("Pendulum-v1"))
    steps = next(iter(collectors.Collector(env, frames_per_batch=_STEPS, total_frames=_STEPS))).reshape(-1)
    with tb.serve() as broker, tb.connect(broker.address) as client:
        for title, length in ("Steps", None), ("Windows", _LENGTH):
            table, ids = client.replay(title, capacity=_CAPACITY, length=length), ("collector", "traj_ids")
            sampler = data.SliceSampler(slice_len=length, traj_key=ids, cache_values=True) if length else None
            storage = data.LazyTensorStorage(_CAPACITY)
            ours = _loops(ReplayBuffer(table, batch_size=_STEPS // (length or 1)), steps)
            theirs = _loops(data.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=_STEPS), steps)
            for figure in ours:
                seconds = effort.pick(1, quick=0.01)
                runs = [(ours[figure].rate(seconds), theirs[figure].rate(seconds)) for _ in range(effort.runs)]
                one, other = (per_second(statistics.median(rates)) for rates in zip(*runs, strict=True))
                yield Row(f"{title}: {figure}", f"{spread([a / b for a, b in runs])}: ours {one}, TorchRL {other}")


def _loops(buffer: Any, steps: Any) -> dict[str, Loop]:
    return {
        "steps extended": Loop(lambda: buffer.extend(steps.copy()), _STEPS).warm(_CAPACITY // _STEPS),
        "steps sampled": Loop(buffer.sample, _STEPS).warm(),
    }
