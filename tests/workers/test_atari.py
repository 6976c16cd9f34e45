"""Atari ids, however they are spelt or registered. Each game takes a fifth of a second to load."""

import re

import ale_py
import gymnasium as gym
import numpy as np
import pytest

from tensorbroker_workers import algorithms, envs
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.errors import Mistake
from tests.workers.commands import command

STACKS = (4, 84, 84)
slow = pytest.mark.system


@pytest.fixture
def find():
    def registered(entry_point="ale_py.env:AtariEnv", max_episode_steps=None, **kwargs):
        gym.register("Mine-v0", entry_point, max_episode_steps=max_episode_steps, kwargs=kwargs)
        return envs.find("Mine-v0")

    yield registered
    del gym.registry["Mine-v0"]


def episode(env):
    """The emulator's frames in each step until a truncation, after which the next step must only reset."""
    vector, actions = env.make(1), np.zeros(1, int)
    _, info = vector.reset(seed=0)
    frames, truncated = [info["episode_frame_number"][0]], [False]
    while not truncated[0] and len(frames) < 50:
        obs, _, _, truncated, info = vector.step(actions)
        frames.append(info["episode_frame_number"][0])
    assert obs.shape == (1, *STACKS) and obs.dtype == np.uint8 and obs[0, -1].std() > 0
    later, reward, terminated, truncated, _ = vector.step(actions)
    assert not (reward.any() or terminated.any() or truncated.any() or np.shares_memory(obs, later))
    return np.diff(frames).tolist()


@pytest.mark.filterwarnings("ignore:.*latest versioned")
@pytest.mark.parametrize(
    "name", ["ALE/Pong", *(pytest.param(name, marks=slow) for name in ("ale_py:ALE/Pong", "Pong", "PongNoFrameskip"))]
)
def test_every_spelling_gives_stacked_frames_from_the_vector_environment(name):
    env = envs.find(name)
    assert (env.observations.shape, env.atari, env.adapted) == (STACKS, True, False)


@slow
@pytest.mark.parametrize("name", ["PongNoFrameskip-v4", "Pong-v4", "ALE/Pong-v5"])
def test_the_ids_of_ale_py_skip_four_frames(name):
    assert set(episode(envs.find(name))) == {4}


def test_an_id_keeps_its_arguments_in_the_vector_environment(find):
    env = find(ale_py.AtariEnv, max_episode_steps=5, game="pong", frameskip=2, full_action_space=True)
    assert (env.actions, env.adapted) == (18, False)
    assert episode(env) == [2] * 5


@slow
def test_an_id_may_skip_no_frames_and_limit_them(find):
    assert episode(find(game="pong", frameskip=1, max_num_frames_per_episode=40)) == [1] * 40


def test_an_id_keeps_the_arguments_that_the_vector_environment_lacks(find):
    env = find(max_episode_steps=4, game="breakout", mode=4, difficulty=1, frameskip=3)
    assert (env.atari, env.adapted) == (True, True)
    assert episode(env) == [3] * 4


@slow
def test_an_entry_point_that_wraps_another_id_keeps_its_wrappers(find):
    def paying():
        game = gym.make("ALE/Pong-v5", obs_type="grayscale")
        assert game.spec.id == "ALE/Pong-v5"  # The wrappers now remember this spec.
        return gym.wrappers.TransformReward(game, lambda _: 7.0)

    vector = find(paying).make(1)
    assert vector.reset(seed=0)[0].shape == (1, *STACKS)
    assert vector.step(np.zeros(1, int))[1] == [7]


@slow
def test_ram_is_an_ordinary_vector(find):
    env = find(game="pong", obs_type="ram")
    assert (env.preset, env.atari, env.make(2).reset()[0].shape) == ("control", False, (2, 128))


@slow
def test_arguments_that_cannot_be_played_are_refused(find):
    with pytest.raises(Mistake, match="mode"):
        find(game="pong", mode=99)


@slow
def test_continuous_actions_play_on_stacked_screens(find):
    env = find(game="pong", continuous=True)
    vector = env.make(1)
    vector.reset(seed=0)
    assert (env.continuous, vector.step(np.ones((1, 3), np.float32))[0].shape) == (True, (1, *STACKS))


@slow
@pytest.mark.parametrize(
    ("name", "arguments", "adapted", "frames"),
    [
        ("ALE/Pong-v5", {"frameskip": 2}, False, 2),
        ("PongNoFrameskip-v4", {"frameskip": 1}, False, 1),
        ("PongNoFrameskip-v4", {"difficulty": 1}, True, 4),
    ],
)
def test_the_commands_arguments_reach_the_game(name, arguments, adapted, frames):
    env = envs.find(name, arguments | {"max_episode_steps": 5})
    assert (env.adapted, episode(env)) == (adapted, [frames] * 5)


@slow
@pytest.mark.parametrize("raw_frames", [True, False])
def test_a_run_resumes_on_the_frames_that_it_was_trained_on(tmp_path, raw_frames):
    env, algorithm = envs.find("ALE/Pong-v5", raw_frames=raw_frames), algorithms.load("apex")
    plan = Plan("apex", "ALE/Pong", {"width": 4, "num_envs": 1, "capacity": 64, "min_size": 8, "batch_size": 2})
    plan.settings["layer_norm"] = True  # The network below starts from the control preset.
    weights = algorithm.network(env, algorithm.settings_of(plan)).state_dict()
    tensors = {f"{network}.{name}": tensor for network in ("policy", "target") for name, tensor in weights.items()}
    Checkpoint(plan, {"now": {}, "curve": []}, tensors).save(tmp_path / "resume.npz")

    with command("train", "apex", "--env", "ALE/Pong", "--actors", 1, "--out", tmp_path, "--resume") as run:
        run.wait_until(lambda: re.search(r"updates +[1-9]", run.output))
        run.process.terminate()
        assert run.wait() == 130, run.output
    assert Checkpoint.load(tmp_path / "resume.npz").progress["now"]["updates"] > 0
