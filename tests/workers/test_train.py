import json
import os
import re
import signal
import subprocess
import sys
import urllib.request
from unittest import mock

import click
import psutil
import pytest
from click.testing import CliRunner

from tensorbroker_workers import cli, envs, process
from tensorbroker_workers.algorithms import load_policy
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.evaluation import Evaluator
from tests.helpers import until
from tests.workers.commands import AIM, CORRIDOR, CUE, command, result

posix = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")


def endless(out):
    return command("train", "apex", "--env", "CartPole-v1", "--actors", 1, "--target", 1000, "--out", out)


def workers(train):
    """The actor, then the learner."""

    def spawned():
        return [child for child in train.survivors() if "--multiprocessing-fork" in child.cmdline()]

    train.wait_until(lambda: len(spawned()) == 2)
    return spawned()


@pytest.mark.system
def test_train_learns_stops_at_the_threshold_and_leaves_its_results(tmp_path):
    with command("train", "apex", "--env", CORRIDOR, "--actors", 1, "--seed", 0, "--out", tmp_path) as train:
        assert train.wait() == 0, train.output
        assert "Reached the target" in train.output

    summary = result(tmp_path)
    assert (summary["stopped"], summary["eval_return"], summary["seed"]) == ("target", 1, 0)
    assert min(summary["env_steps"], summary["updates"], summary["seconds"]) > 0
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    env = envs.find(CORRIDOR)
    policy = load_policy(Checkpoint.load(tmp_path / "checkpoint.npz"), env)
    assert Evaluator(env, seed=1, target=None).play(policy).mean() == 1


@pytest.mark.system
def test_train_says_where_its_page_is_and_names_its_clients(tmp_path):
    with endless(tmp_path) as train:
        train.wait_until(lambda: "\n" in train.output)
        page = re.match(r"Live page: (http://127.0.0.1:\d+/)\n", train.output)[1]

        def names():
            with urllib.request.urlopen(page + "stats") as response:
                return set(re.findall(r'"name": ?"(actor.*?|learner.*?)"', response.read().decode()))

        train.wait_until(lambda: names() == {"actor-0", "learner"})


@pytest.mark.system
@pytest.mark.parametrize(("algorithm", "env"), [("apex", CORRIDOR), ("acer", CORRIDOR), ("r2d2", CUE)])
def test_train_learns_from_shards(tmp_path, algorithm, env):
    with command("train", algorithm, "--env", env, "--actors", 1, "--shards", 2, "--out", tmp_path) as train:
        assert train.wait() == 0, train.output
        assert train.output.count("Live page") == 2
    assert result(tmp_path)["eval_return"] == 1


@pytest.mark.system
@pytest.mark.timeout(600)
def test_train_solves_cartpole(tmp_path):
    with command("train", "apex", "--env", "CartPole-v1", "--out", tmp_path) as train:
        assert train.wait() == 0, train.output
    assert result(tmp_path)["eval_return"] >= 475


@posix
@pytest.mark.system
@pytest.mark.parametrize("how", ["ctrl-c", "sigterm"])
def test_an_interrupt_saves_the_results_and_leaves_no_process(tmp_path, how):
    with endless(tmp_path) as train:
        train.wait_until((tmp_path / "checkpoint.npz").exists)
        workers(train)
        if how == "ctrl-c":
            os.killpg(train.process.pid, signal.SIGINT)
        else:
            train.process.terminate()
        assert train.wait() == 130
        assert "Traceback" not in train.output
    assert result(tmp_path)["stopped"] == "interrupted"
    assert result(tmp_path)["eval_return"] > 0


@posix
def test_ctrl_c_during_start_up_is_quiet(tmp_path):
    with endless(tmp_path) as train:
        workers(train)
        os.killpg(train.process.pid, signal.SIGINT)
        assert train.wait() == 130
        assert "Traceback" not in train.output


@posix
@pytest.mark.parametrize("name", ["the broker", "actor-0", "the learner"])
def test_a_crashed_child_is_named_and_leaves_no_process(tmp_path, name):
    with endless(tmp_path) as train:
        actor, learner = workers(train)
        broker = next(child for child in train.survivors() if "multiprocessing" not in " ".join(child.cmdline()))
        {"the broker": broker, "actor-0": actor, "the learner": learner}[name].kill()
        assert train.wait() == 3
        assert f"Error: {name} died" in train.output


def test_a_killed_launcher_leaves_no_process(tmp_path):
    with endless(tmp_path) as train:
        workers(train)
        psutil.Process(train.process.pid).kill()
        train.wait()
        assert not train.survivors()


@pytest.mark.parametrize("group", [cli.train, cli.learner, cli.actor], ids=lambda group: group.name)
@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        ("acer", "Pendulum-v1", "has continuous actions, which acer can't play; use dpg"),
        ("dpg", "CartPole-v1", "has discrete actions, which dpg can't play; use apex, acer or r2d2"),
    ],
)
def test_an_agent_that_cannot_play_the_actions_names_one_that_can(group, agent, env, message):
    outcome = CliRunner().invoke(group, [agent, "--env", env])
    assert (outcome.exit_code, outcome.output) == (2, f"Error: {env} {message}\n")


@pytest.mark.system
def test_dpg_learns_from_shards_and_resumes(tmp_path):
    common = "train", "dpg", "--env", AIM, "--actors", 1, "--out", tmp_path
    with command(*common, "--shards", 2, "--set", "width=32") as train:
        assert train.wait() == 0, train.output
    first = result(tmp_path)
    assert (first["stopped"], first["eval_return"] > 0.8) == ("target", True)
    with command(*common, "--resume", "--target", 0) as train:
        assert train.wait() == 0, train.output
    assert result(tmp_path)["updates"] > first["updates"]
    assert result(tmp_path)["curve"][-1]["eval_return"] > 0.7


@pytest.mark.system
def test_a_mistake_that_only_the_learner_sees_is_one_line(tmp_path):
    with command("train", "apex", "--env", "CartPole-v1", "--set", "gamma=2", "--out", tmp_path) as train:
        assert train.wait() == 2
        assert train.output.splitlines()[1:] == ["Error: gamma must be between 0 and 1, not 2.0"]


def test_help_needs_no_extra_and_a_command_says_which_to_install():
    script = """
import sys
sys.modules["torch"] = sys.modules["gymnasium"] = None  # as if they were not installed
from tensorbroker_workers.cli import train
train(["apex", "--help"], standalone_mode=False)
train(["apex", "--env", "CartPole-v1"])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "--actors" in done.stdout
    assert done.stderr == "Error: torch is not installed; get it with: pip install 'tensorbroker[workers]'\n"


@posix
@pytest.mark.system
def test_an_interrupt_reaches_a_paused_learner_and_the_actors_that_it_holds_say_goodbye(tmp_path):
    with endless(tmp_path) as train:
        train.wait_until((tmp_path / "checkpoint.npz").exists)
        workers(train)[1].suspend()
        page = re.search(r"Live page: (\S+)", train.output)[1]

        def stats():
            with urllib.request.urlopen(f"{page}stats") as response:
                return json.load(response)

        train.wait_until(lambda: any(t["waiting"] for t in stats()["namespaces"]["default"]["replay"].values()))
        train.process.send_signal(signal.SIGINT)
        assert train.wait() == 130
        assert "goodbye" not in train.output
    assert result(tmp_path)["stopped"] == "interrupted"


def test_an_interrupt_that_lands_in_a_finalizer_still_stops_a_worker():
    class Doomed:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def work():
        with process.worker():
            Doomed()
            until(lambda: False, timeout=10)

    with mock.patch.dict(os.environ), pytest.raises(click.exceptions.Exit) as stop:
        work()
    assert stop.value.exit_code == 130
