import pytest
import torch
from click.testing import CliRunner
from torch import nn

from tensorbroker_workers import cli
from tensorbroker_workers.checkpoint import Checkpoint, LearnerState
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.errors import Mistake
from tests.workers.commands import CORRIDOR, command, result

PLAN = Plan("apex", "CartPole-v1", {})


def learner_state(width=4, lr=0.1):
    networks = nn.ModuleDict({"policy": nn.Linear(3, width), "target": nn.Linear(3, width)})
    return LearnerState(networks, torch.optim.Adam(networks["policy"].parameters(), lr=lr, fused=True))


def update(state):
    state.optimizer.zero_grad()
    (state.networks["policy"](torch.ones(3)) - state.networks["target"](torch.ones(3))).square().sum().backward()
    state.optimizer.step()


def test_a_restored_learner_takes_the_same_next_step(tmp_path):
    first, second = learner_state(), learner_state()
    update(first)
    Checkpoint(PLAN, {}, first.tensors()).save(tmp_path / "resume.npz")
    second.restore(Checkpoint.load(tmp_path / "resume.npz").tensors)
    update(first)
    update(second)
    torch.testing.assert_close(second.tensors(), first.tensors(), rtol=0, atol=0)


def test_the_learning_rate_can_change_but_not_the_network():
    slower = learner_state(lr=0.01)
    slower.restore(learner_state().tensors())
    assert slower.optimizer.param_groups[0]["lr"] == 0.01
    with pytest.raises(Mistake, match="another shape"):
        learner_state(width=5).restore(learner_state().tensors())


def refusal(*arguments):
    outcome = CliRunner().invoke(cli.learner, ["apex", "--env", "Acrobot-v1", "--resume", *map(str, arguments)])
    assert outcome.exit_code == 2
    return outcome.output


def test_resuming_needs_a_run_of_the_same_kind(tmp_path):
    assert "--resume needs --out" in refusal()
    assert "resume.npz: No such file" in refusal("--out", tmp_path)
    Checkpoint(PLAN, {}, {}).save(tmp_path / "resume.npz")
    assert "holds a run of apex on CartPole-v1" in refusal("--out", tmp_path)


@pytest.mark.system
def test_a_run_continues_with_its_network_settings_counters_and_curve(broker, tmp_path):
    common = "apex", "--env", CORRIDOR, "--out", tmp_path
    with command("train", *common, "--actors", 1, "--set", "width=32") as first:
        assert first.wait() == 0, first.output
    before, saved = result(tmp_path), Checkpoint.load(tmp_path / "resume.npz")

    # With no actor there is no update, so whatever it ends with came from the first run.
    with command("learner", *common, "--connect", broker.address, "--resume", "--seconds", 0.1) as second:
        assert second.wait() == 0, second.output
    after = result(tmp_path)
    for field in ("settings", "updates", "env_steps", "curve", "eval_return"):
        assert after[field] == before[field]
    assert after["seconds"] > before["seconds"]
    torch.testing.assert_close(Checkpoint.load(tmp_path / "resume.npz").tensors, saved.tensors, rtol=0, atol=0)
