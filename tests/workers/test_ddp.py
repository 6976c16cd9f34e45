"""Two gloo ranks under torchrun, on loopback."""

import re
import signal
import sys

import numpy as np
import pytest
import torch

from tensorbroker_workers import algorithms, envs
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.learner_run import digest
from tests.helpers import posix_only, stats_of
from tests.workers.commands import AIM, CORRIDOR, CUE, ROOT, command, result

pytestmark = [pytest.mark.system, pytest.mark.timeout(300), posix_only]


@pytest.fixture
def torchrun(monkeypatch, shared_broker, namespace, vacant_address):
    monkeypatch.setenv("TENSORBROKER_ADDRESS", shared_broker.address)
    monkeypatch.setenv("TENSORBROKER_NAMESPACE", namespace)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    meeting = "--master-addr", "127.0.0.1", "--master-port", vacant_address.rpartition(":")[2]
    program = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, *meeting
    return lambda *arguments: command(*arguments, program=program)


@pytest.fixture
def learners(torchrun, tmp_path):
    return lambda algorithm, *arguments: torchrun(
        "-m", "tensorbroker", "learner", algorithm, "--env", CORRIDOR, "--out", tmp_path, *arguments
    )


def actor(algorithm, env=CORRIDOR):
    return command("actor", algorithm, "--env", env)


def rank(group, number):
    return next(child for child in group.survivors() if child.environ().get("RANK") == str(number))


def wait_for_versions(group, client, count=3):
    weights = client.weights("policy")
    last = (stats_of(weights).get("version") or 0) + count
    group.wait_until(lambda: (stats_of(weights).get("version") or 0) >= last)


def assert_stopped_as_one(group, out):
    """Both ranks made the updates that the result counts, and hold the weights that were saved."""
    saved = Checkpoint.load(out / "resume.npz")
    algorithm = algorithms.load(saved.plan.algorithm)
    env = envs.find(saved.plan.env, network=saved.plan.network)
    policy = algorithm.network(env, algorithm.settings_of(saved.plan))
    policy.load_state_dict({name: saved.tensors[f"policy.{name}"] for name in policy.state_dict()})
    ending = f"made {result(out)['updates']:,} updates; weights {digest(policy)}"
    assert sorted(re.findall(r"learner-\d made.*", group.output)) == [f"learner-{n} {ending}" for n in (0, 1)], (
        group.output
    )


def test_apex_ranks_reach_the_target_and_resume_until_their_time_is_up(learners, client, tmp_path):
    with actor("apex") as player, learners("apex", "--set", "width=32") as group:
        assert (group.wait(), player.wait()) == (0, 0), group.output
        assert_stopped_as_one(group, tmp_path)
    first, saved = result(tmp_path), Checkpoint.load(tmp_path / "resume.npz")
    assert (first["stopped"], first["eval_return"]) == ("target", 1)
    table, weights = stats_of(client.replay("experience")), stats_of(client.weights("policy"))
    assert table["updates"] > 1.9 * 128 * first["updates"]  # each rank's own priorities
    assert weights["version"] == 1 + (first["updates"] - 1) // 20  # rank 0's alone

    with learners("apex", "--resume", "--seconds", 1) as group:  # no actor, so the ranks wait for data
        assert group.wait() == 0, group.output
        assert_stopped_as_one(group, tmp_path)
    assert (result(tmp_path)["stopped"], result(tmp_path)["updates"]) == ("seconds", first["updates"])
    torch.testing.assert_close(Checkpoint.load(tmp_path / "resume.npz").tensors, saved.tensors, rtol=0, atol=0)


def test_acer_ranks_share_the_smallest_queue_and_stop_at_a_finish(learners, client, tmp_path):
    with actor("acer") as player, learners("acer", "--target", 2, "--set", "queue_capacity=1") as group:
        wait_for_versions(group, client, 10)
        client.finish()
        assert (group.wait(), player.wait()) == (0, 0), group.output
        assert_stopped_as_one(group, tmp_path)
    assert result(tmp_path)["stopped"] == "finished"


def test_r2d2_ranks_reach_the_target_as_one(learners, tmp_path):
    with actor("r2d2", CUE) as player, learners("r2d2", "--env", CUE) as group:
        assert (group.wait(), player.wait()) == (0, 0), group.output
        assert_stopped_as_one(group, tmp_path)
    assert (result(tmp_path)["stopped"], result(tmp_path)["eval_return"]) == ("target", 1)


def test_dpg_ranks_learn_as_one_with_an_awkward_torso_and_one_of_them_writes_events(learners, tmp_path):
    pytest.importorskip("tensorboard")
    flags = "--env", AIM, "--network", "tests.workers.torsos:Awkward"
    learning = "--target", 0.75, "--tensorboard", tmp_path / "board"
    with command("actor", "dpg", *flags) as player, learners("dpg", *flags, *learning) as group:
        assert (group.wait(), player.wait()) == (0, 0), group.output
        assert_stopped_as_one(group, tmp_path)
    assert result(tmp_path)["stopped"] == "target"
    assert len(list((tmp_path / "board").iterdir())) == 1


def test_a_signal_to_one_rank_or_to_torchrun_stops_both_and_a_resumed_group_stays_equal(learners, client, tmp_path):
    updates = 0
    with actor("apex"):
        for resume in (), ("--resume",):
            with learners("apex", "--target", 2, *resume) as group:
                wait_for_versions(group, client)
                (group.process if resume else rank(group, 1)).send_signal(signal.SIGINT)
                group.wait()
                assert_stopped_as_one(group, tmp_path)
                assert "tensorbroker_workers" not in group.output  # the only traceback is torchrun's
            assert result(tmp_path)["stopped"] == "interrupted"
            assert result(tmp_path)["updates"] > updates
            updates = result(tmp_path)["updates"]


def test_rank_0_saves_the_run_when_another_is_killed(learners, client, tmp_path):
    with actor("apex"), learners("apex", "--target", 2) as group:
        wait_for_versions(group, client)
        rank(group, 1).kill()
        group.wait()
        assert "Error: learner-0 stops because another learner died" in group.output
    assert result(tmp_path)["stopped"] == "interrupted"


GPU_STAND_IN = """
import os, pathlib, signal, sys, threading, torch
from tensorbroker.cli import main
from tensorbroker_workers import ddp

cue, join, step = pathlib.Path(sys.argv.pop(1)), ddp._DistributedGroup.__init__, torch.optim.Adam.step

def join_as_gpu(group, device):
    join(group, torch.device("cuda"))
    group.device = device

def step_or_die(optimizer):
    if cue.exists() and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    step(optimizer)

def mean_or_block(group, values, mean=ddp._DistributedGroup.mean):
    try:
        return mean(group, values)
    except RuntimeError:
        if cue.read_text() == "blocks":
            threading.Event().wait()
        raise

ddp._DistributedGroup.__init__, ddp._DistributedGroup.mean = join_as_gpu, mean_or_block
torch.optim.Adam.step = step_or_die
main()
"""


@pytest.fixture
def gpu_learners(torchrun, tmp_path):
    """Ranks on CPUs that take their device for a GPU. Rank 1 dies in an update once the file `cue` exists."""
    (tmp_path / "ranks.py").write_text(GPU_STAND_IN)
    learner = "learner", "apex", "--env", CORRIDOR, "--out", tmp_path, "--target", 2
    return torchrun(tmp_path / "ranks.py", tmp_path / "cue", *learner)


@pytest.mark.parametrize("collective", ["blocks", "fails"])
def test_a_death_in_an_update_on_gpus_leaves_a_summary_and_no_new_state(gpu_learners, client, tmp_path, collective):
    with actor("apex"), gpu_learners as group:
        wait_for_versions(group, client)
        (tmp_path / "cue").write_text(collective)
        group.wait()
        assert "Error: learner-0 stops because another learner died" in group.output
    assert (result(tmp_path)["stopped"], result(tmp_path)["eval_return"]) == ("interrupted", None)
    assert not (tmp_path / "resume.npz").exists()


def test_ranks_on_gpus_stop_as_one_at_a_finish(gpu_learners, client, tmp_path):
    with actor("apex"), gpu_learners as group:
        wait_for_versions(group, client)
        client.finish()
        assert group.wait() == 0, group.output
        assert_stopped_as_one(group, tmp_path)


def test_a_mistake_that_only_rank_0_sees_stops_both(learners):
    with learners("apex", "--resume") as group:
        assert group.wait() != 0
        assert "resume.npz: No such file" in group.output
        assert "Error: learner-1 stops because learner-0 failed" in group.output


def test_the_recipe_in_the_docs_learns_and_stops_with_equal_weights(torchrun, client, tmp_path):
    script = tmp_path / "learner.py"
    script.write_text(re.search(r"```py\n(.*?)```", (ROOT / "docs/ddp.md").read_text("utf-8"), re.DOTALL)[1])
    obs, truth = np.random.default_rng(0).standard_normal((1000, 4), np.float32), np.float32([1, 2, 3, 4])
    client.replay("experience", capacity=1000, alpha=0.6).insert({"obs": obs, "target": obs @ truth})
    network, subscriber = torch.nn.Linear(4, 1), client.weights("policy").subscribe()
    with torchrun(script) as group:
        group.wait_until(lambda: subscriber.load_into(network) and np.allclose(network.weight.data, truth, atol=0.1))
        client.finish()
        assert group.wait() == 0, group.output
        first, second = re.findall(r"^rank \d: (.*)", group.output, re.MULTILINE)
    assert first == second
