"""The algorithms that the commands offer, and what each one provides.

To add one, write a package beside `apex` that exports an `ALGORITHM`, and name it in `cli.SUMMARIES`. It gets the
three commands, the launcher, evaluation, progress, checkpoints and results.
"""

import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.envs import Env
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.networks import Policy
from tensorbroker_workers.options import changed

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

    def settings_of(self, plan: Plan) -> S:
        return changed(self.presets["control"], plan.settings)


def load(name: str) -> Algorithm[Any]:
    algorithm: Algorithm[Any] = importlib.import_module(f"tensorbroker_workers.{name}").ALGORITHM
    return algorithm


def load_policy(checkpoint: Checkpoint, env: Env) -> Policy:
    """The network that was saved, on the CPU."""
    algorithm = load(checkpoint.plan.algorithm)
    policy = algorithm.network(env, algorithm.settings_of(checkpoint.plan))
    policy.load_state_dict(checkpoint.tensors)
    return policy
