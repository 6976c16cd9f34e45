"""R2D2 through `train`, `learner` and `actor`."""

import psutil
import pytest

import tensorbroker as tb
from tensorbroker_workers import cartpole
from tests.helpers import stats_of
from tests.workers.commands import CUE, command, result

pytestmark = [pytest.mark.system, pytest.mark.timeout(400)]


@pytest.mark.parametrize("env", [cartpole.ID, "tests.workers.toys:Blinkered-v0"])
def test_train_balances_the_pole_without_its_velocities(tmp_path, env):
    with command("train", "r2d2", "--env", env, "--target", 300, "--seconds", 300, "--out", tmp_path) as train:
        assert train.wait() == 0, train.output
    assert result(tmp_path)["stopped"] == "target"
    assert result(tmp_path)["eval_return"] >= 300


def test_a_run_learns_to_remember_and_resumes_with_its_memory(tmp_path):
    common = "train", "r2d2", "--env", CUE, "--actors", 1, "--out", tmp_path
    with command(*common, "--set", "width=32") as train:
        assert train.wait() == 0, train.output
    first = result(tmp_path)
    assert (first["stopped"], first["eval_return"]) == ("target", 1)

    # This rate is too small to move a weight, so only the saved network can reach the target.
    with command(*common, "--resume", "--set", "learning_rate=1e-30", "--seconds", 60) as train:
        assert train.wait() == 0, train.output
    second = result(tmp_path)
    assert (second["stopped"], second["eval_return"], second["settings"]["width"]) == ("target", 1, 32)
    assert second["updates"] > first["updates"]


def test_an_early_actor_and_its_learner_carry_on_across_a_broker_restart(tmp_path):
    def role(name, *arguments):
        return command(name, "r2d2", "--connect", broker.address, "--env", CUE, *arguments)

    def wait_for_updates(client):
        learner.wait_until(lambda: (stats_of(client.weights("policy")).get("version") or 0) >= 3)
        learner.wait_until(lambda: stats_of(client.replay("experience")).get("samples", 0) > 50_000)

    with tb.serve() as broker, role("actor") as actor:
        actor.wait_until(lambda: "Waiting for a learner" in actor.output)
        with role("learner", "--target", 2, "--out", tmp_path) as learner:
            with tb.connect(broker.address) as client:
                wait_for_updates(client)
            psutil.Process(broker.pid).kill()
            broker.close()

            with tb.serve(bind=broker.address), tb.connect(broker.address) as client:
                wait_for_updates(client)
                client.finish()
                assert (learner.wait(), actor.wait()) == (0, 0), learner.output + actor.output
    assert result(tmp_path)["stopped"] == "finished"
