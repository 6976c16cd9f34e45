"""What `LeadingRun` does around an algorithm's loop."""

import math
from dataclasses import asdict

import pytest
import torch

from tensorbroker_workers import envs, learner_main
from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.ddp import LearnerGroup
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.options import LearnerOptions
from tests.workers.commands import result


@pytest.fixture
def run_learner(client, tmp_path):
    """Runs a loop in the learner's place, and returns the result."""

    def run_learner(loop, out=tmp_path, resume=False):
        env, settings = envs.find("CartPole-v1"), Settings(width=4)
        options = LearnerOptions(algorithm="apex", env=env.id, seed=0, out=out, resume=resume)
        earlier = Checkpoint.load(out / "resume.npz") if resume else None
        plan = Plan("apex", env.id, asdict(settings))
        run = learner_main.LeadingRun(client, env, plan, LearnerGroup(torch.device("cpu")), options, earlier)
        network = QNetwork(env, settings)

        def learn():
            run.start(network, torch.optim.Adam(network.parameters()))
            loop(run, network)

        run.run_loop(learn)
        return result(out)

    return run_learner


def test_the_best_policy_is_kept_and_scored_afresh(run_learner, tmp_path, monkeypatch):
    monkeypatch.setattr(learner_main, "EVALUATE_SECONDS", 0)
    monkeypatch.setattr(learner_main, "EVALUATE_SHARE", math.inf)

    def lean(self, obs):
        """Pushes towards the pole's lean, or away from it, by the sign of one weight."""
        return (self.value.bias * obs[:, 2] > 0).long()

    def loop(run, network):
        for sign in (-1, 1, -1):
            network.value.bias.data.fill_(sign)
            run.step(loss=1.0)

    monkeypatch.setattr(QNetwork, "greedy", lean)
    summary = run_learner(loop)
    bad, good, bad_again = (point["eval_return"] for point in summary["curve"])
    assert max(bad, bad_again) < 15 < min(good, summary["eval_return"])
    assert summary["eval_return"] != good
    assert Checkpoint.load(tmp_path / "checkpoint.npz").progress["updates"] == 2


def test_a_crashed_run_resumes_from_its_periodic_save(run_learner, monkeypatch):
    monkeypatch.setattr(learner_main, "RESUME_SECONDS", 0)

    def diverge(run, network):
        network.value.bias.data.fill_(7)
        run.step(loss=1.0)
        network.value.bias.data.fill_(math.nan)
        run.step(loss=math.nan)

    def carry_on(run, network):
        assert (run.updates, network.value.bias.item()) == (1, 7)
        run.step(loss=1.0)

    with pytest.raises(Failure, match="loss is nan at update 2"):
        run_learner(diverge)
    assert run_learner(carry_on, resume=True)["updates"] == 2


def test_an_interrupted_run_leaves_its_results_and_an_open_namespace(run_learner, client, tmp_path):
    def loop(run, network):
        run.step(loss=1.0)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_learner(loop)
    assert (result(tmp_path)["stopped"], result(tmp_path)["updates"]) == ("interrupted", 1)
    assert {path.name for path in tmp_path.iterdir()} == {"checkpoint.npz", "resume.npz", "result.json", "curve.png"}
    client.store()["still"] = "open"


def test_a_directory_that_cannot_be_written_fails_before_training(run_learner, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Mistake, match="can't write to"):
        run_learner(pytest.fail, out=tmp_path / "file" / "run")
