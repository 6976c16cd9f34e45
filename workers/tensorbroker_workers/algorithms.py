"""The algorithms that the commands offer, and what each one provides.

To add one, write a package beside `apex` that exports an `ALGORITHM`, and name it in `SUMMARIES`. It gets the three
commands, the launcher, evaluation, progress, checkpoints and results.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tensorbroker_workers.errors import Mistake

if TYPE_CHECKING:
    from tensorbroker_workers.actor_main import ActorRun
    from tensorbroker_workers.envs import Env
    from tensorbroker_workers.learner_run import LearnerRun
    from tensorbroker_workers.networks import Policy

SUMMARIES = {
    "apex": "Ape-X DQN: Q-learning from a prioritized replay table.",
    "acer": "ACER: an actor-critic that learns from a queue and a replay table.",
}

S = TypeVar("S")


@dataclass(frozen=True)
class Algorithm(Generic[S]):
    presets: Mapping[str, S]
    """Named instances of one frozen dataclass of numbers and flags. "control" is required, and is the fallback."""

    network: Callable[[Env, S], Policy]
    """Builds the network that a checkpoint holds."""

    learn: Callable[[LearnerRun, S], None]
    """The learner's loop: see `LearnerRun`."""

    act: Callable[[ActorRun, S], None]
    """An actor's loop: see `ActorRun`. It is given the learner's settings."""

    def preset(self, name: str | None, env: Env) -> S:
        if name is None:
            return self.presets.get(env.preset, self.presets["control"])
        if name not in self.presets:
            raise Mistake(f"there is no preset {name!r}; the presets are {', '.join(self.presets)}")
        return self.presets[name]


def load(name: str) -> Algorithm[Any]:
    """Imports an algorithm, and torch with it."""
    algorithm: Algorithm[Any] = importlib.import_module(f"tensorbroker_workers.{name}").ALGORITHM
    return algorithm
