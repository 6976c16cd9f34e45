"""What every actor does around an algorithm's own loop: it reports its steps and returns."""

import time
from typing import Any

import numpy as np
from gymnasium.vector import VectorWrapper
from numpy.typing import NDArray

import tensorbroker as tb
from tensorbroker_workers import envs
from tensorbroker_workers.coordination import Coordinator, Totals

REPORT_SECONDS = 0.5


class ActorRun:
    """What an algorithm's actor is given. Its loop runs until a call raises `tb.Finished`:

    envs = run.make_envs(16)
    obs, _ = envs.reset(seed=run.seed)
    while True:
        ...  # Step, and send experience through run.client.

    An actor must not wait for ever for its first weights: a restarted broker has none until the learner next updates,
    for which the learner needs experience.
    """

    def __init__(self, client: tb.Client, env: envs.Env, seed: int) -> None:
        self.client = client
        self.env = env
        self.seed = seed

    def make_envs(self, count: int) -> envs.Envs:
        """Vector environments whose steps and returns reach the learner's progress and results."""
        return _Reporting(self.env.make(count), Coordinator(self.client))


class _Reporting(VectorWrapper):
    """Counts the actor's steps and returns, and posts the totals. Only the actor's own thread uses it."""

    def __init__(self, env: envs.Envs, coordinator: Coordinator) -> None:
        super().__init__(env)
        self._coordinator = coordinator
        self._totals = Totals()
        self._returns = np.zeros(env.num_envs)
        self._resetting = 0  # So many environments only reset in the next step, which does not count.
        self._report_at = 0.0

    def step(self, actions: NDArray[Any]) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        done = terminated | truncated
        self._totals.steps += len(done) - self._resetting
        self._returns += reward
        self._resetting = int(np.count_nonzero(done))
        if self._resetting:
            self._totals.episodes += self._resetting
            self._totals.returns += float(self._returns[done].sum())
            self._returns[done] = 0
        if time.monotonic() >= self._report_at:
            self._coordinator.post_totals(self._totals)
            self._report_at = time.monotonic() + REPORT_SECONDS
        return obs, reward, terminated, truncated, info
