"""The `train`, `learner` and `actor` commands. Each imports its code only when it runs, so --help is quick."""

import math
import os
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from tensorbroker_workers.errors import Mistake, missing
from tensorbroker_workers.options import ActorOptions, LearnerOptions

SUMMARIES = {
    "apex": "Ape-X DQN: Q-learning from a prioritized replay table.",
    "acer": "ACER: an actor-critic that learns from a queue and a replay table.",
}


def _finite(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value


_COMMON = [
    click.Option(["--env"], required=True, metavar="ID", help="A Gymnasium environment with discrete actions."),
    click.Option(
        ["--seed"],
        type=click.IntRange(0, 2**32 - 1),
        default=lambda: random.SystemRandom().getrandbits(31),
        metavar="S",
        help="Seeds the networks and the environments. By default, a random one.",
    ),
]
_LAUNCHING = [
    click.Option(
        ["--actors"], type=click.IntRange(1), default=2, show_default=True, metavar="N", help="Actor processes."
    ),
    click.Option(
        ["--shards"], type=click.IntRange(1), default=1, show_default=True, metavar="N", help="Brokers for the table."
    ),
    click.Option(["--ray"], metavar="ADDRESS", help="Run on this Ray cluster: HOST:PORT, or auto."),
]
_CONNECTION = [
    click.Option(
        ["--connect"],
        metavar="ADDRESS",
        help="The broker, or shards with commas between; else $TENSORBROKER_ADDRESS, or 127.0.0.1:5555.",
    ),
    click.Option(["--namespace"], metavar="NAME", help="One for each run; else $TENSORBROKER_NAMESPACE."),
    click.Option(["--key"], metavar="FILE", help="The client.key of a broker with keys; else $TENSORBROKER_KEY."),
]
_NAME = click.Option(["--name"], metavar="NAME", help="This actor, in the broker's stats. By default, actor-SEED.")
_LEARNING = [
    click.Option(
        ["--seconds"],
        type=click.FloatRange(0, min_open=True),
        callback=_finite,
        metavar="T",
        help="Stop after so long.",
    ),
    click.Option(
        ["--target"],
        type=float,
        callback=_finite,
        metavar="R",
        help="Stop at this return. By default, the environment's threshold.",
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


def _train(actors: int, shards: int, ray: str | None, **flags: Any) -> None:
    from importlib.util import find_spec

    options = _learner_options(**flags)
    if ray is None:
        from tensorbroker_workers import launcher

        launcher.train(options, actors, shards)
    elif find_spec("ray") is None:
        raise missing("ray", "ray")
    else:
        from tensorbroker_workers.ray import driver

        driver.train(options, actors, shards, ray)


def _learner(**flags: Any) -> None:
    from tensorbroker_workers import process

    ranked = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    process.run(_learner_options(**flags, ranked=ranked))


def _actor(name: str | None, **flags: Any) -> None:
    from tensorbroker_workers import process

    process.run(ActorOptions(name=name or f"actor-{flags['seed']}", **flags))


def _group(
    name: str, summary: str, run: Callable[..., None], options: list[click.Option], *examples: str
) -> click.Group:
    """A command with one subcommand for each algorithm, whose name fills the {} of the examples."""

    def described(text: str, algorithm: str) -> str:
        return "\n  ".join([f"{text}\n\n\b\nExamples:", *(example.format(algorithm) for example in examples)])

    commands = [
        click.Command(each, callback=partial(run, algorithm=each), params=[*options], help=described(text, each))
        for each, text in SUMMARIES.items()
    ]
    return click.Group(name, commands, help=described(summary, "apex"))


train = _group(
    "train",
    "Train an agent: a broker, a learner and actors, in one command.",
    _train,
    [*_COMMON, *_LAUNCHING, *_LEARNING],
    "tensorbroker train {} --env CartPole-v1 --actors 2 --out runs/demo",
    "tensorbroker train {} --env CartPole-v1 --actors 32 --ray auto",
)
learner = _group(
    "learner",
    "Run an agent's learner against a running broker.",
    _learner,
    [*_COMMON, *_CONNECTION, *_LEARNING],
    "tensorbroker learner {} --env CartPole-v1 --connect 127.0.0.1:5555",
    "torchrun --nproc-per-node 2 -m tensorbroker learner {} --env CartPole-v1",
)
actor = _group(
    "actor",
    "Run one of an agent's actors against a running broker.",
    _actor,
    [*_COMMON, *_CONNECTION, _NAME],
    "tensorbroker actor {} --env CartPole-v1 --connect 127.0.0.1:5555",
    "tensorbroker actor {} --env CartPole-v1 --key client.key --name rack-7",
)
