"""Central inference over a multiprocessing.Pipe for each actor. A batch is whichever observations have arrived."""

from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import numpy as np

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import SPAWN


def ask(ready: Callable[[], None], pipe: Connection) -> None:
    obs = w.observation()
    ready()
    while True:
        pipe.send(obs)
        pipe.recv()


def measure(workload: str, seconds: float) -> systems.Rates:
    near, far = zip(*(SPAWN.Pipe() for _ in range(w.INFERENCE_ACTORS)), strict=True)
    policy = w.policy()

    def answer() -> int:
        asking = wait(near, systems.PATIENCE)
        for pipe, action in zip(asking, policy(np.array([pipe.recv() for pipe in asking])), strict=True):
            pipe.send(action)
        return len(asking)

    with systems.started(ask, [(pipe,) for pipe in far]):
        return systems.inference_rates(answer, seconds)


if __name__ == "__main__":
    systems.main(measure)
