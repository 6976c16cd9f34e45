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

from tensorbroker_workers import env_args
from tensorbroker_workers.errors import Mistake, missing
from tensorbroker_workers.options import CONTINUOUS_AGENTS, ActorOptions, LearnerOptions

SUMMARIES = {
    "apex": "Ape-X DQN: Q-learning from a prioritized replay table.",
    "acer": "ACER: an actor-critic that learns from a queue and a replay table.",
    "r2d2": "R2D2: recurrent Q-learning from a prioritized table of windows.",
    "dpg": "Ape-X DPG: continuous actions, from a prioritized replay table.",
}


def _finite(_: click.Context, __: click.Parameter, value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number")
    return value


def _flag(spelling: str, metavar: str | None, help: str, **more: Any) -> click.Option:
    return click.Option(spelling.split(), metavar=metavar, help=help, **more)


_count = partial(_flag, type=click.IntRange(1), show_default=True)
_seed = partial(_flag, type=click.IntRange(0, 2**32 - 1), default=lambda: random.SystemRandom().getrandbits(31))

_COMMON = [
    _flag("--env", "ID", "A Gymnasium environment. MODULE:ID imports MODULE first.", required=True),
    _flag(
        "--env-arg env_args",
        "NAME=VALUE",
        "An argument for the environment; may be repeated.",
        multiple=True,
        callback=lambda _, __, flags: env_args.split(flags),
    ),
    _flag("--network", "MODULE:NAME", "Your own torso: a class or function that takes the observation space."),
    _seed("--seed", "S", "Seeds the networks and the environments. By default, a random one."),
]
_LAUNCHING = [
    _count("--actors", "N", "Actor processes.", default=2),
    _count("--shards", "N", "Brokers for the table.", default=1),
    _flag("--ray", "ADDRESS", "Run on this Ray cluster: HOST:PORT, or auto."),
]
_CONNECTION = [
    _flag(
        "--connect",
        "ADDRESS",
        "The broker, or shards with commas between; else $TENSORBROKER_ADDRESS, or 127.0.0.1:5555.",
    ),
    _flag("--namespace", "NAME", "One for each run; else $TENSORBROKER_NAMESPACE."),
    _flag("--key", "FILE", "The client.key of a broker with keys; else $TENSORBROKER_KEY."),
]
_NAME = _flag("--name", "NAME", "This actor, in the broker's stats. By default, actor-SEED.")
_LEARNING = [
    _flag("--seconds", "T", "Stop after so long.", type=click.FloatRange(0, min_open=True), callback=_finite),
    _flag(
        "--target", "R", "Stop at this return. By default, the environment's threshold.", type=float, callback=_finite
    ),
    _flag("--out", "DIR", "For the results. By default, new under runs/.", type=click.Path(path_type=Path)),
    _flag("--resume", None, "Continue the run in --out, with the settings that it had.", is_flag=True),
    _flag("--device", "NAME", "The learner's torch device.", default="cpu", show_default=True),
    _flag("--preset", "NAME", "The settings: control, minatar or atari. By default, as the environment."),
    _flag("--set changes", "NAME=VALUE", "Change one of the algorithm's settings.", multiple=True),
    _flag("--tensorboard", "DIR", "Write the run's scalars here, for TensorBoard.", type=click.Path(path_type=Path)),
]


def _folder(flags: dict[str, Any]) -> str | None:
    """Only a command that names a module looks in the current folder."""
    return str(Path.cwd()) if flags["network"] or ":" in flags["env"] else None


def _learner_options(out: Path | None, **flags: Any) -> LearnerOptions:
    if flags["resume"] and out is None:
        raise Mistake("--resume needs --out, the directory of the run to continue")
    name = f"{flags['algorithm']}-{flags['env']}-{time.strftime('%Y%m%d-%H%M%S')}"
    return LearnerOptions(out=out or Path("runs", re.sub(r"[^\w.-]", "-", name)), folder=_folder(flags), **flags)


def _train(actors: int, shards: int, ray: str | None, **flags: Any) -> None:
    from importlib.util import find_spec

    options = _learner_options(**flags)
    if ray is None:
        from tensorbroker_workers import launcher

        launcher.train(options, actors, shards)
    else:
        from tensorbroker_workers.ray.folder import require_posix

        require_posix()
        if find_spec("ray") is None:
            raise missing("ray", "ray")
        from tensorbroker_workers.ray import driver

        driver.train(options, actors, shards, ray)


def _learner(**flags: Any) -> None:
    from tensorbroker_workers import process

    ranked = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    process.run(_learner_options(**flags, ranked=ranked))


def _actor(name: str | None, **flags: Any) -> None:
    from tensorbroker_workers import process

    process.run(ActorOptions(name=name or f"actor-{flags['seed']}", folder=_folder(flags), **flags))


def _group(
    name: str, summary: str, run: Callable[..., None], options: list[click.Option], *examples: str
) -> click.Group:
    """A command with one subcommand for each algorithm, whose name and environment fill the examples' two {}."""

    def described(text: str, algorithm: str) -> str:
        env = "Pendulum-v1" if algorithm in CONTINUOUS_AGENTS else "CartPole-v1"
        return "\n  ".join([f"{text}\n\n\b\nExamples:", *(example.format(algorithm, env) for example in examples)])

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
    "tensorbroker train {} --env {} --actors 2 --out runs/demo",
    "tensorbroker train {} --env {} --actors 32 --ray auto",
)
learner = _group(
    "learner",
    "Run an agent's learner against a running broker.",
    _learner,
    [*_COMMON, *_CONNECTION, *_LEARNING],
    "tensorbroker learner {} --env {} --connect 127.0.0.1:5555",
    "torchrun --nproc-per-node 2 -m tensorbroker learner {} --env {}",
)
actor = _group(
    "actor",
    "Run one of an agent's actors against a running broker.",
    _actor,
    [*_COMMON, *_CONNECTION, _NAME],
    "tensorbroker actor {} --env {} --connect 127.0.0.1:5555",
    "tensorbroker actor {} --env {} --key client.key --name rack-7",
)
