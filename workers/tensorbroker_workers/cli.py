"""The `train`, `learner` and `actor` commands. Nothing here imports torch or Gymnasium, so that --help is quick."""

import re
import secrets
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from tensorbroker_workers import launcher, process
from tensorbroker_workers.algorithms import SUMMARIES
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.options import ActorOptions, LearnerOptions

train = click.Group("train", help="Train an agent: a broker, a learner and actors, in one command.")
learner = click.Group("learner", help="Run an agent's learner against a running broker.")
actor = click.Group("actor", help="Run one of an agent's actors against a running broker.")

_COMMON = [
    click.Option(["--env"], required=True, metavar="ID", help="A Gymnasium environment with discrete actions."),
    click.Option(
        ["--seed"],
        type=click.IntRange(0, 2**32 - 1),
        default=lambda: secrets.randbits(31),
        metavar="S",
        help="Seeds the networks and the environments. By default, a random one.",
    ),
]
_ACTORS = click.Option(
    ["--actors"], type=click.IntRange(1), default=2, show_default=True, metavar="N", help="Actor processes."
)
_CONNECTION = [
    click.Option(["--connect"], metavar="ADDRESS", help="The broker; else $TENSORBROKER_ADDRESS, or 127.0.0.1:5555."),
    click.Option(["--namespace"], metavar="NAME", help="One for each run; else $TENSORBROKER_NAMESPACE."),
    click.Option(["--key"], metavar="FILE", help="The client.key of a broker with keys; else $TENSORBROKER_KEY."),
]
_LEARNING = [
    click.Option(["--seconds"], type=click.FloatRange(0, min_open=True), metavar="T", help="Stop after so long."),
    click.Option(
        ["--target"], type=float, metavar="R", help="Stop at this return. By default, the environment's threshold."
    ),
    click.Option(
        ["--out"], type=click.Path(path_type=Path), metavar="DIR", help="For the results. By default, new under runs/."
    ),
    click.Option(["--resume"], is_flag=True, help="Continue the run in --out, with the settings that it had."),
    click.Option(["--device"], default="cpu", show_default=True, metavar="NAME", help="The learner's torch device."),
    click.Option(
        ["--preset"], metavar="NAME", help="The settings: control, minatar or atari. By default, as the environment."
    ),
    click.Option(
        ["--set", "changes"], multiple=True, metavar="NAME=VALUE", help="Change one of the algorithm's settings."
    ),
]


def _learner_options(out: Path | None, **flags: Any) -> LearnerOptions:
    if flags["resume"] and out is None:
        raise Mistake("--resume needs --out, the directory of the run to continue")
    name = f"{flags['algorithm']}-{flags['env']}-{time.strftime('%Y%m%d-%H%M%S')}"
    return LearnerOptions(out=out or Path("runs", re.sub(r"[^\w.-]", "-", name)), **flags)


def _train(actors: int, **flags: Any) -> None:
    launcher.train(_learner_options(**flags), actors)


def _learner(**flags: Any) -> None:
    process.learner(_learner_options(**flags))


def _actor(**flags: Any) -> None:
    process.actor(ActorOptions(**flags))


def _offer(group: click.Group, run: Callable[..., None], options: list[click.Option]) -> None:
    for name, summary in SUMMARIES.items():
        group.add_command(click.Command(name, callback=partial(run, algorithm=name), params=[*options], help=summary))


_offer(train, _train, [*_COMMON, _ACTORS, *_LEARNING])
_offer(learner, _learner, [*_COMMON, *_CONNECTION, *_LEARNING])
_offer(actor, _actor, [*_COMMON, *_CONNECTION])
