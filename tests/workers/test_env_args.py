"""`--env-arg`: its values, where they go, and what happens when two commands differ."""

import math

import numpy as np
import pytest
from click.testing import CliRunner

from tensorbroker_workers import cli, env_args, envs
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Coordinator, Plan
from tensorbroker_workers.errors import Mistake


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("-0.5", -0.5),
        ("1e-3", 0.001),
        ("-inf", -math.inf),
        ("False", False),
        ("true", True),
        ("None", None),
        ("null", None),
        ("[1, -2.5, true]", [1, -2.5, True]),
        ("(2,5)", (2, 5)),
        ("[SF,FG]", ["SF", "FG"]),
        ('{"a": [null, -inf], 2: b}', {"a": [None, -math.inf], 2: "b"}),
        ("'007'", "007"),
        *((text, text) for text in ("8x8", "", "a=b", "maps/a b.txt", r"C:\new", "1+1", "5#x", "print('run')")),
    ],
)
def test_a_value_is_read_as_it_is_meant(text, value):
    assert repr(env_args.parse(env_args.split(["x=0", f"x={text}"]))) == repr({"x": value})


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("g", "--env-arg takes NAME=VALUE"),
        ("=1", "--env-arg takes NAME=VALUE"),
        ("g=[1,", "--env-arg g: [1, is not a list"),
        ("g=[print('run')]", "is not a list"),
        ("gravity=1", "unexpected keyword argument 'gravity'"),
        ("g=strong", "failed in its first step, with the arguments {'g': 'strong'}"),
        ("max_episode_steps=long", "max_episode_steps"),
    ],
)
def test_a_bad_argument_is_named(flag, message):
    outcome = CliRunner().invoke(cli.train, ["dpg", "--env", "Pendulum-v1", "--env-arg", flag])
    assert (outcome.exit_code, message in outcome.output) == (2, True), outcome.output


def test_arguments_reach_a_vector_entry_point():
    vector = envs.find("CartPole-v1", {"sutton_barto_reward": True, "max_episode_steps": 2}).make(3)
    assert type(vector.unwrapped).__name__ == "CartPoleVectorEnv"
    vector.reset(seed=0)
    steps = [vector.step(np.zeros(3, int)) for _ in range(2)]
    assert [(reward[0], truncated[0]) for _, reward, _, truncated, _ in steps] == [(0, False), (0, True)]


def test_arguments_reach_single_environments_and_their_spaces():
    env = envs.find("FrozenLake-v1", {"desc": ["SG"], "is_slippery": False, "disable_env_checker": True})
    vector = env.make(8)
    vector.reset(seed=0)
    assert (env.observations.shape, vector.step(np.full(8, 2))[1].tolist()) == ((2,), [1] * 8)
    assert envs.find("FrozenLake-v1").observations.shape == (16,)


def test_commands_agree_by_value_and_not_by_spelling(client):
    def plan(**texts):
        return Plan("apex", "FrozenLake-v1", {}, env_args=texts)

    Coordinator(client).open(plan(is_slippery="false", desc="[SF, FG]"))
    posted = Coordinator(client).wait_for_plan()
    posted.expect(plan(desc="['SF','FG']", is_slippery="False"))
    with pytest.raises(Mistake) as caught:
        posted.expect(plan(is_slippery="false"))
    assert "--env-arg 'desc=[SF, FG]', and this command has --env-arg is_slippery=false;" in caught.value.message


def test_resuming_needs_the_same_arguments(tmp_path):
    Checkpoint(Plan("dpg", "Pendulum-v1", {}, env_args={"g": "3"}), {}, {}).save(tmp_path / "resume.npz")
    outcome = CliRunner().invoke(cli.learner, ["dpg", "--env", "Pendulum-v1", "--resume", "--out", str(tmp_path)])
    assert (outcome.exit_code, "holds a run with --env-arg g=3, and" in outcome.output) == (2, True)


def test_a_plan_without_the_newer_flags_has_only_the_fields_that_released_actors_take(client):
    Coordinator(client).open(Plan("apex", "CartPole-v1", {}))
    assert set(client.store("run")["plan"]) == {"algorithm", "env", "settings"}
