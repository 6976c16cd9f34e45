"""`learner` and `actor`, started apart."""

import psutil
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.server.auth import Keyring
from tensorbroker_workers import cli
from tensorbroker_workers.coordination import Coordinator, Plan
from tensorbroker_workers.errors import Mistake
from tests.workers.commands import CORRIDOR, command, result


def role(name, address, *arguments):
    return command(name, "apex", "--connect", address, "--env", CORRIDOR, *arguments)


def wait_for_updates(learner, address):
    """Versions beyond the first come only from updates, which need an actor's experience."""
    with tb.connect(address) as client:
        subscription = client.weights("policy").subscribe()

        def published():
            try:
                subscription.latest(min_version=3, timeout=0.2)
            except tb.Timeout:
                return False
            return True

        learner.wait_until(published)


@pytest.mark.system
def test_an_early_actor_and_its_learner_carry_on_when_the_broker_restarts(tmp_path):
    with tb.serve() as broker, role("actor", broker.address) as actor:
        actor.wait_until(lambda: "Waiting for a learner" in actor.output)
        with role("learner", broker.address, "--target", 2, "--out", tmp_path) as learner:
            wait_for_updates(learner, broker.address)
            psutil.Process(broker.pid).kill()
            broker.close()

            with tb.serve(bind=broker.address), tb.connect(broker.address) as client:
                wait_for_updates(learner, broker.address)
                assert Coordinator(client).wait_for_plan().env == CORRIDOR  # for actors that join later
                client.finish()
                assert learner.wait() == 0, learner.output
                assert actor.wait() == 0, actor.output
    assert result(tmp_path)["stopped"] == "finished"


def test_a_learner_without_actors_still_stops_on_time(broker, tmp_path):
    arguments = ["apex", "--connect", broker.address, "--env", CORRIDOR, "--seconds", "0.1", "--out", str(tmp_path)]
    outcome = CliRunner().invoke(cli.learner, arguments)
    assert outcome.exit_code == 0, outcome.output
    summary = result(tmp_path)
    assert (summary["stopped"], summary["updates"], summary["env_steps"]) == ("seconds", 0, 0)
    assert summary["eval_return"] is not None


@pytest.mark.system
def test_a_namespace_serves_one_run_after_another_in_either_order(broker, tmp_path):
    for first, second in (("learner", "actor"), ("actor", "learner")):
        arguments = {"learner": ("--out", tmp_path / first), "actor": ()}
        with role(first, broker.address, *arguments[first]) as early:
            early.wait_until(lambda: early.output)
            with role(second, broker.address, *arguments[second]) as late:
                assert (early.wait(), late.wait()) == (0, 0), early.output + late.output
        assert result(tmp_path / first)["eval_return"] == 1


@pytest.mark.parametrize("by_learner", [True, False])
def test_a_new_run_empties_a_finished_namespace(client, by_learner):
    coordinator = Coordinator(client)
    coordinator.open(Plan("apex", "CartPole-v1", {}))
    client.store()["old"] = 1
    (coordinator.close if by_learner else client.finish)()
    coordinator.open(Plan("apex", "Acrobot-v1", {}))
    assert coordinator.wait_for_plan().env == "Acrobot-v1"
    assert "old" not in client.store()


def test_a_run_does_not_take_over_another_kind_of_run(client):
    Coordinator(client).open(Plan("apex", "CartPole-v1", {}))
    with pytest.raises(Mistake, match="holds a run of apex on CartPole-v1, not of apex on Acrobot-v1"):
        Coordinator(client).open(Plan("apex", "Acrobot-v1", {}))


@pytest.mark.system
def test_both_roles_reach_a_broker_with_keys(tmp_path):
    key = Keyring(tmp_path / "keys").create()
    with (
        tb.serve(keys=key.parent) as broker,
        role("actor", broker.address, "--key", key) as actor,
        role("learner", broker.address, "--key", key, "--target", -1000, "--out", tmp_path / "run") as learner,
    ):
        assert (learner.wait(), actor.wait()) == (0, 0), learner.output + actor.output
    assert result(tmp_path / "run")["stopped"] == "target"


@pytest.mark.system
def test_train_ignores_the_key_of_another_broker(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBROKER_KEY", str(Keyring(tmp_path / "keys").create()))
    with command("train", "apex", "--env", CORRIDOR, "--seconds", 1, "--out", tmp_path / "run") as train:
        assert train.wait() == 0, train.output
