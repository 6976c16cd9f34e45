"""`batches(device="cuda")`, beside batches on the host that the learner moves with `.to("cuda")`.

A learner on the broker's host takes batches of 512 from a prioritized table, of control transitions or of stacked Pong
ones, stored whole. It either only waits for each batch to arrive, or also trains a network on it and sends the errors
back as priorities. The two ways take turns, for 3 s each after a warm-up. There is no target.
"""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

import tensorbroker as tb
from benchmarks.harness import workloads
from benchmarks.harness.figures import Effort, Row, Skipped, per_second, spread
from benchmarks.harness.timing import Loop

Step = Callable[[tb.Sample, dict[str, Any]], object]


def run(effort: Effort) -> Iterator[Row]:
    import torch

    if not torch.cuda.is_available():
        raise Skipped("there is no CUDA GPU")
    yield Row("The GPU", torch.cuda.get_device_name())
    seconds = effort.pick(3.0, quick=0.2)
    for workload in "small", "atari":
        with tb.serve() as broker, tb.connect(broker.address) as client:
            replay = client.replay("items", capacity=20_000, alpha=workloads.ALPHA)
            for batch in workloads.batches(workload) * 20:
                replay.insert(batch)
            steps = {"arriving": lambda *_: torch.cuda.current_stream().synchronize(), "training": _train(replay)}
            for title, step in steps.items():
                runs = [[_rate(replay, step, fed, seconds) for fed in (True, False)] for _ in range(effort.runs)]
                fed, moved = (per_second(statistics.median(side)) for side in zip(*runs, strict=True))
                ratios = spread([fed / moved for fed, moved in runs])
                yield Row(f"Batches of {workload} items, {title}", f"{ratios}: {fed}, and {moved} with `.to`")


def _rate(replay: tb.Replay, step: Step, fed: bool, seconds: float) -> float:
    import torch

    with replay.batches(workloads.SAMPLE_SIZE, device="cuda" if fed else "cpu") as batches:

        def take() -> None:
            sample = next(batches)
            step(sample, {name: field.to("cuda") for name, field in {**sample.data, "weights": sample.weights}.items()})

        return Loop(take, drain=torch.cuda.synchronize).warm(20).rate(seconds)


def _train(replay: tb.Replay) -> Step:
    """One update of DQN, with the network of Mnih et al. (2015) for images, and two hidden layers for vectors."""
    import torch
    from torch import nn

    obs = torch.as_tensor(replay.sample(1).data["obs"])
    layers: list[nn.Module] = [nn.LazyLinear(512), nn.ReLU()]
    if obs.ndim > 2:
        sizes = (32, 8, 4), (64, 4, 2), (64, 3, 1)
        layers = [*(layer for size in sizes for layer in (nn.LazyConv2d(*size), nn.ReLU())), nn.Flatten()]
    network = nn.Sequential(*layers, nn.LazyLinear(512), nn.ReLU(), nn.LazyLinear(1)).cuda()
    network(obs.cuda().float())
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-5, fused=True)

    def step(sample: tb.Sample, data: dict[str, Any]) -> None:
        with torch.no_grad():
            targets = data["reward"] + 0.5 * network(data["next_obs"] / 255)[:, 0]
        errors = (network(data["obs"] / 255)[:, 0] - targets).abs()
        optimizer.zero_grad()
        (data["weights"] * errors).mean().backward()
        optimizer.step()
        replay.update_priorities(sample.ids, errors)

    return step
