import sys

import numpy as np
import pytest
import torch

from tensorbroker_workers import envs
from tensorbroker_workers.devices import find_device
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.networks import Torso


@pytest.mark.parametrize(
    ("name", "shape", "actions", "threshold"),
    [
        ("CartPole-v1", (4,), 2, 475),
        ("Acrobot-v1", (6,), 3, -100),
        ("FrozenLake-v1", (16,), 4, 0.7),
        ("Blackjack-v1", (45,), 2, None),
        ("MinAtar/Seaquest-v1", (10, 10, 10), 6, None),
        ("tests.workers.toys:Camera-v0", (40, 48, 3), 2, None),
        ("ALE/Pong-v5", (4, 84, 84), 6, None),
    ],
)
def test_any_observation_becomes_one_array_that_the_network_takes(name, shape, actions, threshold):
    env = envs.find(name)
    assert (env.observations.shape, env.actions, env.threshold) == (shape, actions, threshold)
    vector = env.make(3)
    vector.reset(seed=0)
    obs, *_ = vector.step(np.full(3, actions - 1))
    features = Torso(env, 8)(torch.as_tensor(obs))
    assert features.shape == (3, 8)
    assert features.isfinite().all()


@pytest.mark.parametrize(
    ("name", "preset", "parameters"),
    [("MinAtar/Breakout-v1", "minatar", 525_392), ("PongNoFrameskip-v4", "atari", 1_684_128)],
)
def test_pixels_get_their_standard_network_and_preset(name, preset, parameters):
    env = envs.find(name)
    assert env.preset == preset
    assert sum(parameter.numel() for parameter in Torso(env, 512).parameters()) == parameters


def test_atari_rewards_are_the_games_own():
    vector = envs.find("ALE/MsPacman-v5").make(1)
    assert vector.reset(seed=0)[0].dtype == np.uint8
    assert max(vector.step(np.zeros(1, int))[1][0] for _ in range(100)) == 10


@pytest.mark.parametrize(("name", "module"), [("ALE/Unseen-v5", "ale_py"), ("MinAtar/Unseen-v1", "minatar.gym")])
def test_a_missing_game_package_says_what_to_install(monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(Mistake, match=r"pip install 'tensorbroker\[atari\]'"):
        envs.find(name)


@pytest.mark.parametrize("name", ["abacus", "cuda:99", "meta"])
def test_an_unusable_device_is_refused_in_one_line(name):
    with pytest.raises(Mistake, match=f"^can't use device {name}: .+$"):
        find_device(name)


def test_every_combination_of_a_multidiscrete_action_gets_a_number():
    env = envs.find("tests.workers.toys:Dials-v0")
    vector = env.make(env.actions)
    vector.reset()
    assert vector.step(np.arange(env.actions))[0].tolist() == [[1, 5], [1, 6], [1, 7], [2, 5], [2, 6], [2, 7]]


def test_an_endless_environment_gets_a_time_limit(monkeypatch):
    monkeypatch.setattr(envs, "MAX_EPISODE_STEPS", 3)
    vector = envs.find("tests.workers.toys:Dials-v0").make(1)
    vector.reset()
    assert [vector.step(np.zeros(1, int))[3][0] for _ in range(3)] == [False, False, True]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("CartPol-v1", "Did you mean: `CartPole`"),
        ("no_such_module:Maze-v0", "no_such_module"),
        ("not an id", "can't make not an id"),
    ],
)
def test_an_environment_that_cannot_be_played_is_refused_in_one_line(name, message):
    with pytest.raises(Mistake, match=message) as caught:
        envs.find(name)
    assert "\n" not in caught.value.message
