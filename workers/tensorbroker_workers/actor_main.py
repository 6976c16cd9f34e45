"""An actor process, around the algorithm's own loop."""

import contextlib
import time
from typing import Any

import click
import numpy as np
import torch
from gymnasium.vector import VectorWrapper
from numpy.typing import NDArray

import tensorbroker as tb
from tensorbroker_workers import algorithms, envs
from tensorbroker_workers.coordination import Coordinator, Totals
from tensorbroker_workers.options import ActorOptions, changed
from tensorbroker_workers.process import connect

REPORT_SECONDS = 0.5


class ActorRun:
    """What an algorithm's actor is given. Its loop runs until a call raises `tb.Finished`:

    envs = run.make_envs(16)
    obs, _ = envs.reset(seed=run.seed)
    while True:
        ...  # step, and send experience through run.client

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


def main(options: ActorOptions, *, quiet: bool = False) -> None:
    env = envs.find(options.env)
    algorithm = algorithms.load(options.algorithm)
    # Neighbouring seeds would share episodes, since Gymnasium numbers a vector's environments on from the seed.
    seed = int(np.random.default_rng(options.seed).integers(2**30))
    torch.manual_seed(seed)
    say = (lambda _: None) if quiet else click.echo
    with contextlib.suppress(tb.Finished), connect(options, options.name) as client:
        say("Waiting for a learner.")
        plan = Coordinator(client).wait_for_plan()
        plan.expect(options.algorithm, options.env)
        say(f"Playing {env.id}.")
        with torch.no_grad():
            algorithm.act(ActorRun(client, env, seed), changed(algorithm.presets["control"], plan.settings))
    say("The run is over.")


class _Reporting(VectorWrapper):
    def __init__(self, env: envs.Envs, coordinator: Coordinator) -> None:
        super().__init__(env)
        self._coordinator = coordinator
        self._totals = Totals()
        self._returns = np.zeros(env.num_envs)
        self._resetting = 0
        self._report_at = 0.0

    def step(self, actions: NDArray[Any]) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        result = _, reward, terminated, truncated, _ = self.env.step(actions)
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
        return result
