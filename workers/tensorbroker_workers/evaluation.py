"""Greedy episodes, and the decision that a policy has reached its target."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tensorbroker_workers.devices import move_fields
from tensorbroker_workers.envs import Env, Envs
from tensorbroker_workers.networks import NO_ACTION, Policy

EPISODES = 20
CONFIRMING_EPISODES = 100
NARROW_PASSES = 10
# So many steps with no reward end an episode: a policy that never serves would idle for half an hour.
ATARI_IDLE_STEPS = 2_000


@dataclass(frozen=True)
class Evaluation:
    mean_return: float
    solved: bool


class Evaluator:
    """Scores policies, on episodes with new seeds each time. The learner's main thread owns its environments."""

    def __init__(self, env: Env, seed: int, target: float | None) -> None:
        self._env = env
        self._target = target
        self._rng = np.random.default_rng([seed, 1])
        self._envs: dict[int, Envs] = {}
        self._passes = 0

    def play(self, policy: Policy, episodes: int = EPISODES, *, until: float = np.inf) -> NDArray[np.float64]:
        """The returns of one episode in each of so many environments. Raises TimeoutError at monotonic `until`."""
        if episodes not in self._envs:
            self._envs[episodes] = self._env.make(episodes)
        envs = self._envs[episodes]
        device = next(policy.parameters()).device
        obs, _ = envs.reset(seed=int(self._rng.integers(2**30)))
        returns, reward, actions = np.zeros(episodes), np.zeros(episodes), self._no_actions(episodes)
        state = torch.zeros(episodes, policy.state_size, device=device)  # It has a row for each episode still playing.
        playing, idle = np.ones(episodes, bool), np.zeros(episodes, int)
        with torch.no_grad():
            while playing.any():
                if time.monotonic() > until:
                    raise TimeoutError
                rows = np.flatnonzero(playing)
                seen = {"obs": obs[rows], "action": actions[rows], "reward": reward[rows]}
                step = move_fields({name: torch.as_tensor(each) for name, each in seen.items()}, device)
                chosen, state = policy.decide(step, state)
                actions[rows] = chosen.cpu().numpy()
                obs, reward, terminated, truncated, _ = envs.step(actions)
                returns[playing] += reward[playing]
                playing &= ~(terminated | truncated)
                if self._env.atari:
                    idle = np.where(reward == 0, idle + 1, 0)
                    playing &= idle < ATARI_IDLE_STEPS
                if not playing[rows].all():
                    state = state[torch.as_tensor(playing[rows], device=device)]
        return returns

    def _no_actions(self, episodes: int) -> NDArray[Any]:
        if self._env.continuous:
            return np.zeros((episodes, self._env.actions), np.float32)
        return np.full(episodes, NO_ACTION, np.int64)

    def evaluate(self, policy: Policy, *, until: float = np.inf) -> Evaluation:
        """Scores a policy. One that seems to reach the target must do so again, over many more episodes.

        Stopping at the first lucky score would save a policy that fails its final evaluation. So it has to pass by a
        margin, unless the environment is so noisy that policies keep passing without one.
        """
        returns = self.play(policy, until=until)
        if self._target is None or returns.mean() < self._target:
            return Evaluation(float(returns.mean()), solved=False)
        returns = self.play(policy, CONFIRMING_EPISODES, until=until)
        if returns.mean() < self._target:
            return Evaluation(float(returns.mean()), solved=False)
        self._passes += 1
        solved = worst_likely_mean(returns, self._rng) >= self._target or self._passes >= NARROW_PASSES
        return Evaluation(float(returns.mean()), solved)


def worst_likely_mean(returns: NDArray[np.float64], rng: np.random.Generator) -> float:
    """The mean that a fresh evaluation beats 999 times in 1,000, by resampling; failures are too rare to be normal."""
    return float(np.quantile(rng.choice(returns, (10_000, EPISODES)).mean(axis=1), 0.001))
