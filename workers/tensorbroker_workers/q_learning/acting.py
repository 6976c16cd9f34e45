"""How an actor gets its weights, and how it explores."""

import contextlib
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

import tensorbroker as tb
from tensorbroker_workers.q_learning.resources import WEIGHTS
from tensorbroker_workers.q_learning.settings import QSettings


def follow(client: tb.Client, network: nn.Module) -> tb.Subscriber:
    """Subscribes to the learner's weights, and loads the first version if it comes soon."""
    weights = client.weights(WEIGHTS).subscribe()
    with contextlib.suppress(tb.Timeout):  # A restarted broker has no weights until the learner gets experience.
        weights.load_into(network, wait=True, timeout=5)
    return weights


class Explorer:
    """Chooses epsilon-greedy actions, with one environment on each rung of the ladder."""

    def __init__(self, settings: QSettings, seed: int) -> None:
        self._epsilons = epsilon_ladder(settings)
        self._rng = np.random.default_rng(seed)

    def choose(self, q: NDArray[Any]) -> NDArray[Any]:
        count, actions = q.shape
        explore = self._rng.random(count) < self._epsilons
        return np.where(explore, self._rng.integers(actions, size=count), q.argmax(axis=1))


def epsilon_ladder(settings: QSettings) -> NDArray[Any]:
    """From `epsilon` down to nearly greedy. Each actor spans the whole ladder, so actors can come and go."""
    return settings.epsilon ** (1 + settings.epsilon_exponent * np.linspace(0, 1, settings.num_envs))
