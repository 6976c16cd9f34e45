"""What a command line asks for, and the settings that follow from it."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

import click

from tensorbroker_workers.errors import Mistake

S = TypeVar("S")

CONTINUOUS_AGENTS = ("dpg",)  # These play Box actions, and the others play discrete ones.


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    algorithm: str
    env: str
    seed: int
    env_args: dict[str, str] = dataclasses.field(default_factory=dict)
    network: str | None = None
    folder: str | None = None  # The command's current folder, if `env` or `network` names a module.
    connect: str | None = None
    namespace: str | None = None
    key: str | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ActorOptions(WorkerOptions):
    name: str
    quiet: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnerOptions(WorkerOptions):
    out: Path
    seconds: float | None = None
    target: float | None = None
    resume: bool = False
    preset: str | None = None
    device: str = "cpu"
    changes: tuple[str, ...] = ()
    tensorboard: Path | None = None
    ranked: bool = False  # The learner is one of several ranks that torchrun has started.

    def actor(self, index: int, connect: str, restarts: int = 0) -> ActorOptions:
        """One of this run's actors. Each has a seed of its own, and another when it is restarted."""
        seed = restarts << 52 | self.seed << 20 | index
        shared = {name: getattr(self, name) for name in ("algorithm", "env", "env_args", "network", "folder")}
        return ActorOptions(**shared, seed=seed, connect=connect, name=f"actor-{index}", quiet=True)


def check_ranges(settings: Any, *, fractions: Collection[str], may_be_zero: Collection[str]) -> None:
    """Every number in a dataclass of settings must be positive, unless it is named here."""
    for name, value in vars(settings).items():
        if name in fractions:
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {value}")
        elif name in may_be_zero:
            if value < 0:
                raise ValueError(f"{name} can't be negative")
        elif not isinstance(value, bool) and value <= 0:
            raise ValueError(f"{name} must be positive, not {value}")


def changed(settings: S, changes: Mapping[str, Any]) -> S:
    """A copy of a dataclass of settings with some values replaced; text is parsed as the setting's own type."""
    values = dict(vars(settings))
    for name, value in changes.items():
        if name not in values:
            raise Mistake(f"there is no setting {name!r}; the settings are {', '.join(values)}")
        try:
            values[name] = click.types.convert_type(type(values[name]))(value)
        except click.BadParameter as error:
            raise Mistake(f"setting {name}: {error.message}") from None
        if isinstance(values[name], float) and not math.isfinite(values[name]):
            raise Mistake(f"setting {name}: {value} is not a finite number")
    try:
        return type(settings)(**values)
    except ValueError as error:  # The dataclass's own checks raise it.
        raise Mistake(str(error)) from None


def parse_changes(changes: tuple[str, ...]) -> dict[str, str]:
    for change in changes:
        if "=" not in change:
            raise Mistake(f"--set takes NAME=VALUE, not {change!r}")
    return dict(change.split("=", 1) for change in changes)
