from dataclasses import replace

import numpy as np
import pytest
import torch

from tensorbroker_workers import envs
from tensorbroker_workers.apex import ALGORITHM
from tensorbroker_workers.apex.actor import act
from tensorbroker_workers.apex.learner import double_q_returns
from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.apex.table import open_table
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.options import changed, parse_changes
from tensorbroker_workers.q_learning.acting import epsilon_ladder
from tensorbroker_workers.q_learning.resources import MIN_PRIORITY
from tests.helpers import until
from tests.workers.acting import acting


def test_the_ladder_runs_from_epsilon_to_its_eighth_power():
    np.testing.assert_allclose(epsilon_ladder(Settings(num_envs=8)), [0.4**power for power in range(1, 9)])
    assert epsilon_ladder(Settings(num_envs=1)) == [0.4]


def test_the_mean_q_is_the_value_head():
    network, obs = QNetwork(envs.find("Acrobot-v1"), Settings()), torch.randn(5, 6)
    torch.testing.assert_close(network(obs).mean(dim=1, keepdim=True), network.value(network.torso(obs)))


def test_the_network_picks_the_next_action_and_the_target_values_it():
    batch = {"reward": torch.tensor([1.0, 2.0]), "discount": torch.tensor([0.5, 0.0]), "next_obs": None}
    online, target = torch.tensor([[0.0, 1.0], [1.0, 0.0]]), torch.tensor([[100.0, 10.0], [7.0, 7.0]])
    assert double_q_returns(lambda _: online, lambda _: target, batch).tolist() == [6, 2]


def test_an_actor_gives_each_transition_its_td_error_under_the_published_weights(client):
    env, settings = envs.find("CartPole-v1"), Settings(min_size=500, alpha=1.0)
    network = QNetwork(env, settings)
    client.weights("policy").publish(network)
    with acting(act, client, env, settings):
        sample = open_table(client, env, settings).sample(256, device="cpu")

    batch = sample.data
    assert set(batch) == {"obs", "action", "reward", "next_obs", "discount"}
    q = network(batch["obs"])[range(256), batch["action"]]
    td_errors = (double_q_returns(network, network, batch) - q).abs() + MIN_PRIORITY
    scale = sample.probabilities / td_errors
    torch.testing.assert_close(scale, scale.mean().expand(256), rtol=1e-3, atol=0)


def test_an_actor_follows_new_weights(client):
    env = envs.find("CartPole-v1")
    settings = Settings(min_size=256, capacity=256, epsilon=0.0, samples_per_insert=0.0)
    network, replay = QNetwork(env, settings), open_table(client, env, settings)
    with acting(act, client, env, settings):
        for favourite in (0, 1):
            network.advantage.bias.data = 100 * torch.eye(2)[favourite]
            client.weights("policy").publish(network)
            until(lambda: (replay.sample(64).data["action"] == favourite).all())  # noqa: B023


@pytest.mark.parametrize(("name", "frame_dims"), [("ALE/MsPacman-v5", 2), ("tests.workers.toys:Camera-v0", 3)])
def test_screens_reach_the_learner_as_bytes_through_a_table_of_frames_with_rewards_clipped(client, name, frame_dims):
    env = envs.find(name)
    settings = replace(ALGORITHM.preset(None, env), num_envs=1, n_step=1, width=4, capacity=1_000, min_size=120)
    replay = open_table(client, env, settings)
    client.weights("policy").publish(QNetwork(env, settings))
    with acting(act, client, env, settings):
        batch = replay.sample(200, device="cpu").data
        assert replay.settings["frames"] == {"obs": frame_dims, "next_obs": frame_dims}
    assert (batch["obs"].dtype, batch["obs"].shape[1:]) == (torch.uint8, env.observations.shape)
    assert batch["reward"].max() == 1  # of 10 for a pellet, or 5 for a picture


def test_the_preset_follows_the_environment_unless_one_is_named():
    pong = envs.find("ALE/Pong-v5")
    atari = ALGORITHM.preset(None, pong)
    assert (atari.capacity, atari.min_size, atari.batch_size) == (2_000_000, 50_000, 512)
    assert (atari.n_step, atari.alpha, atari.beta, atari.clip_rewards) == (3, 0.6, 0.4, True)
    assert ALGORITHM.preset("control", pong) == Settings()
    with pytest.raises(Mistake, match="no preset 'doom'; the presets are control, minatar, atari"):
        ALGORITHM.preset("doom", pong)


def test_settings_are_parsed_as_their_own_types():
    assert changed(Settings(), parse_changes(("n_step=2", "gamma=1e-1"))) == Settings(n_step=2, gamma=0.1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("gamma", "NAME=VALUE"),
        ("gama=0.9", "no setting 'gama'; the settings are gamma"),
        ("n_step=1.5", "n_step: '1.5' is not a valid integer"),
        ("learning_rate=nan", "not a finite number"),
        ("gamma=2", "gamma must be between 0 and 1"),
        ("alpha=0", "alpha must be positive"),
        ("batch_size=0", "batch_size must be positive"),
        ("capacity=10", "min_size 2,000 is more than"),
    ],
)
def test_a_bad_setting_is_named(change, message):
    with pytest.raises(Mistake, match=message):
        changed(Settings(), parse_changes((change,)))
