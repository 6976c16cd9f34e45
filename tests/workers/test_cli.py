"""What the three commands say before any work starts."""

import os
import shlex
import sys

import pytest
from click.testing import CliRunner

from tensorbroker_workers import cli
from tensorbroker_workers.options import LearnerOptions
from tests.helpers import run_script


@pytest.mark.parametrize("algorithm", [[], ["apex"], ["acer"], ["r2d2"], ["dpg"]], ids=str)
@pytest.mark.parametrize("group", [cli.train, cli.learner, cli.actor], ids=lambda group: group.name)
def test_each_help_has_examples_that_parse(group, algorithm):
    text = CliRunner().invoke(group, [*algorithm, "--help"]).output
    examples = [line.partition(f"tensorbroker {group.name} ")[2] for line in text.splitlines() if "--env " in line]
    examples = list(filter(None, examples))
    assert examples
    for example in examples:
        name, *arguments = shlex.split(example)
        env = group.commands[name].make_context(name, arguments).params["env"]
        assert env == ("Pendulum-v1" if name == "dpg" else "CartPole-v1")


def test_the_commands_import_nothing_heavy():
    loaded = run_script("import sys, tensorbroker_workers.cli; print(*sys.modules)").stdout.split()
    assert not {"torch", "gymnasium", "numpy", "zmq", "psutil", "rich", "ray", "multiprocessing"} & set(loaded)


@pytest.mark.parametrize(
    ("group", "arguments", "message"),
    [
        (cli.train, "--seconds nan", "nan is not a finite number"),
        (cli.train, "--target inf", "inf is not a finite number"),
        (cli.train, "--shards 0", "0 is not in the range"),
        (cli.train, "--env :", "can't make :"),
        (cli.train, "--env .x:Y-v0", "can't make .x:Y-v0"),
        (cli.train, "--ray auto", "pip install 'tensorbroker[ray]'" if os.name == "posix" else "needs a POSIX system"),
        (cli.learner, "--connect nowhere", "'nowhere' is not of the form"),
        (cli.learner, "--device abacus", "can't use device abacus"),
        (cli.actor, "--key absent.key", "absent.key"),
    ],
    ids=lambda value: value if str(value).startswith("--") else "",
)
def test_a_mistake_is_named_without_a_traceback(group, arguments, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    outcome = CliRunner().invoke(group, ["apex", "--env", "CartPole-v1", *arguments.split()])
    assert outcome.exit_code == 2, outcome.exception
    assert message in outcome.output.splitlines()[-1]


def test_ray_is_refused_where_there_is_no_fork(monkeypatch):
    monkeypatch.delattr(os, "fork", raising=False)
    monkeypatch.setitem(sys.modules, "ray", None)
    outcome = CliRunner().invoke(cli.train, ["apex", "--env", "CartPole-v1", "--ray", "auto"])
    assert (outcome.exit_code, "--ray needs a POSIX system" in outcome.output) == (2, True)


def test_every_actor_and_every_restart_has_a_seed_of_its_own(tmp_path):
    runs = [LearnerOptions(algorithm="apex", env="", seed=seed, out=tmp_path) for seed in (0, 1, 2**32 - 1)]
    seeds = {run.actor(index, "", restarts).seed for run in runs for index in range(3) for restarts in range(3)}
    assert len(seeds) == 27
