"""ACER through `train`, `learner` and `actor`."""

import contextlib

import psutil
import pytest
import torch

import tensorbroker as tb
from tensorbroker_workers import envs
from tensorbroker_workers.acer.network import policy_network
from tensorbroker_workers.acer.rollouts import WEIGHTS
from tensorbroker_workers.acer.settings import Settings
from tests.workers.commands import CORRIDOR, command, result
from tests.workers.toys import Corridor


def role(name, broker, *arguments):
    return command(name, "acer", "--connect", broker.address, "--env", CORRIDOR, *arguments)


def wait_for_rounds(learner, client):
    """Each version after the first takes a fresh batch from the queue and replayed ones from the table."""
    subscriber = client.weights(WEIGHTS).subscribe()

    def published():
        with contextlib.suppress(tb.Timeout):
            return subscriber.latest(min_version=5, timeout=0.2)

    learner.wait_until(published)


def wait_for_the_way_out(learner, client):
    policy, subscriber = policy_network(envs.find(CORRIDOR), Settings()), client.weights(WEIGHTS).subscribe()
    rooms, doors = torch.eye(6)[:5], torch.tensor(Corridor.DOORS) + 1
    learner.wait_until(lambda: subscriber.load_into(policy) and (policy(rooms)[range(5), doors] > 0.8).all())


@pytest.mark.system
def test_an_early_actor_and_its_learner_learn_across_a_broker_restart(tmp_path):
    with tb.serve() as broker, role("actor", broker) as actor:
        actor.wait_until(lambda: "Waiting for a learner" in actor.output)
        with role("learner", broker, "--target", 2, "--out", tmp_path) as learner:
            with tb.connect(broker.address) as client:
                wait_for_rounds(learner, client)
            psutil.Process(broker.pid).kill()
            broker.close()

            with tb.serve(bind=broker.address), tb.connect(broker.address) as client:
                wait_for_rounds(learner, client)
                wait_for_the_way_out(learner, client)
                client.finish()
                assert learner.wait() == 0, learner.output
                assert actor.wait() == 0, actor.output
    assert result(tmp_path)["stopped"] == "finished"


@pytest.mark.system
@pytest.mark.parametrize("change", ["replay_ratio=0", "max_lag=0", "queue_capacity=1"])
def test_an_early_learner_learns_with_extreme_settings(broker, tmp_path, change):
    with role("learner", broker, "--set", change, "--out", tmp_path) as learner:
        learner.wait_until(lambda: learner.output)
        with role("actor", broker) as actor:
            assert (learner.wait(), actor.wait()) == (0, 0), learner.output + actor.output
    assert result(tmp_path)["eval_return"] == 1


@pytest.mark.system
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_train_solves_cartpole(tmp_path, seed):
    with command("train", "acer", "--env", "CartPole-v1", "--seed", seed, "--seconds", 90, "--out", tmp_path) as train:
        assert train.wait() == 0, train.output
    assert result(tmp_path)["eval_return"] >= 475
