"""`--network`: what the user's module is given, how the agents treat it, and how its faults are reported."""

import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from gymnasium import spaces

import tensorbroker as tb
from tensorbroker_workers import algorithms, cli, envs
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Coordinator, Plan
from tensorbroker_workers.ddp import LearnerGroup
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.evaluation import Evaluator
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.own_torso import OwnTorso, own_torsos
from tests.workers.acting import acting
from tests.workers.commands import LEVER, MADE, command, result
from tests.workers.own_folder import FLAGS, fill

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")

TORSOS = "tests.workers.torsos"
SMALL = {"width": 4, "num_envs": 2, "min_size": 8, "batch_size": 4, "target_every": 3}


@pytest.fixture(autouse=True)
def _own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def torso(name, env="CartPole-v1", **arguments):
    return OwnTorso(envs.find(env, arguments, network=f"{TORSOS}:{name}"))


def spied(space):
    """One observation as the environment gave it, and as the module saw it."""
    env = envs.find(MADE, {"observations": space}, network=f"{TORSOS}:Spy")
    vector, spy = env.make(1), OwnTorso(env)
    spy(torch.as_tensor(vector.reset(seed=0)[0]))
    assert spy.own.space == space
    return vector.envs[0].unwrapped.obs, spy.own.seen


@pytest.mark.parametrize("shape", [(), (3,), (3, 2), (5, 4, 3)])
def test_a_box_arrives_as_float32_in_its_own_shape_and_unscaled(shape):
    given, seen = spied(spaces.Box(0, 255, shape, np.uint8))
    assert (seen.dtype, seen.tolist()) == (torch.float32, [given.tolist()])


def test_dicts_and_tuples_keep_their_structure_and_discrete_parts_are_one_hot():
    inner = spaces.Tuple([spaces.Discrete(3, start=5), spaces.MultiBinary((2, 2))])
    given, seen = spied(spaces.Dict([("picture", spaces.Box(0, 255, (4, 4, 3), np.uint8)), ("more", inner)]))
    assert seen["picture"].tolist() == [given["picture"].tolist()]
    assert seen["more"][0].tolist() == [np.eye(3)[given["more"][0] - 5].tolist()]
    assert seen["more"][1].tolist() == [given["more"][1].tolist()]


def test_a_maker_need_not_take_the_space():
    assert torso("needs_nothing").width == 5


def test_only_a_pass_with_gradients_uses_dropout_and_moves_statistics():
    awkward, obs = torso("Awkward"), torch.ones(256, 4).cumsum(0)
    with torch.no_grad():
        assert torch.equal(awkward(obs), awkward(obs))
    assert awkward.own.norm.num_batches_tracked == 0
    assert not torch.equal(awkward(obs), awkward(obs))
    assert (awkward.own.norm.num_batches_tracked, awkward.own.pretrained.num_batches_tracked) == (2, 0)
    assert obs[0].tolist() == [1] * 4


@pytest.mark.parametrize("name", cli.SUMMARIES)
def test_each_agent_learns_with_it_and_copies_its_buffers_to_the_trailing_network(client, name, tmp_path):
    class Brief(LearnerRun):
        def step(self, **metrics):
            super().step(**metrics)
            if self.updates == 4:
                raise tb.Finished

    env = envs.find(LEVER if name == "dpg" else MADE, network=f"{TORSOS}:Awkward")
    algorithm, plan = algorithms.load(name), Plan(name, env.id, {"width": 4} if name == "acer" else SMALL)
    settings, run = algorithm.settings_of(plan), Brief(client, env, plan, LearnerGroup(torch.device("cpu")))
    with acting(algorithm.act, client, env, settings):
        run.run_loop(lambda: algorithm.learn(run, settings))

    passes = [int(each.own.norm.num_batches_tracked) for each in own_torsos(run._state.networks)]
    assert passes == {"acer": [4, 4, 4], "dpg": [4, 4, 3, 3]}.get(name, [4, 3])
    Checkpoint(plan, {}, run._policy.state_dict()).save(tmp_path / "saved.npz")
    saved = algorithms.load_policy(Checkpoint.load(tmp_path / "saved.npz"), env)
    assert Evaluator(env, seed=0, target=None).play(saved, 1).tolist() == [1]
    torch.testing.assert_close(saved.state_dict(), run._policy.state_dict(), rtol=0, atol=0)


def refusal(*arguments, group=cli.train):
    outcome = CliRunner().invoke(group, ["apex", "--env", "CartPole-v1", *map(str, arguments)])
    assert outcome.exit_code == 2, outcome.exception
    return outcome.output


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ("nets", "--network takes MODULE:NAME"),
        ("absent:Net", "no module absent is installed, or is in the current folder"),
        ("absent.py:Net", "leave out the .py"),
        ("my/nets.py:Net", "is not a module's name"),
        (f"{TORSOS}:Absent", f"{TORSOS} has no Absent"),
        (f"{TORSOS}:INSTANCE", "is an instance of Linear"),
        (f"{TORSOS}:gives_a_list", "must return a torch.nn.Module, and returned list"),
        (f"{TORSOS}:three_axes", "(batch, features), but gave shape (2, 4, 1) for a batch of 2"),
        (f"{TORSOS}:squeezes", "gave shape (4,) for a batch of 1"),
        (f"{TORSOS}:pair", "gave tuple"),
        (f"{TORSOS}:idle_lazy", "spare.weight belongs to a lazy layer"),
        (f"{TORSOS}:bfloat", "spare.weight is torch.bfloat16"),
    ],
)
def test_a_network_that_cannot_work_is_refused_in_one_line(network, message):
    output = refusal("--network", network)
    assert message in output
    assert output.count("\n") == 1


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("raises", ["failed when called with the observation space", 'return {}["oops"]', "KeyError: 'oops'"]),
        ("wrong_input", ["failed on a batch of 2", "cannot be multiplied"]),
        ("locked", ["can't be copied for a target network", "lock"]),
    ],
)
def test_the_users_exception_comes_with_its_traceback_and_none_of_ours(name, parts):
    output = refusal("--network", f"{TORSOS}:{name}")
    assert [part for part in parts if part not in output] == []
    assert "tensorbroker_workers" not in output


@pytest.mark.parametrize(("flag", "name"), [("--network", "Net"), ("--env", "Maze-v0")])
@pytest.mark.parametrize(
    ("module", "source", "message"),
    [
        ("needy", "import absent_dependency", 'needy.py", line 1'),
        ("broken", "def", "SyntaxError"),
        ("script", "raise SystemExit(0)", "SystemExit"),
        ("random", "", "hides your random.py"),
    ],
)
def test_a_faulty_module_in_the_current_folder_is_named(tmp_path, monkeypatch, flag, name, module, source, message):
    (tmp_path / f"{module}.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    assert message in refusal(flag, f"{module}:{name}")


def test_a_name_in_a_checkpoint_or_in_the_store_is_never_imported(
    tmp_path, monkeypatch, client, shared_broker, namespace
):
    (tmp_path / "planted.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    plan = Plan("apex", "CartPole-v1", {}, network="planted:Net")
    Checkpoint(plan, {}, {}).save(tmp_path / "resume.npz")
    Coordinator(client).open(plan)
    joining = "--connect", shared_broker.address, "--namespace", namespace
    for output in refusal("--resume", "--out", tmp_path, group=cli.learner), refusal(*joining, group=cli.actor):
        assert "a run with --network planted:Net, and this command has no --env-arg or --network" in output
    assert "planted" not in sys.modules


@pytest.mark.system
def test_train_runs_and_resumes_with_the_modules_of_the_current_folder_which_hide_nothing(tmp_path):
    fill(tmp_path)
    updates = 0
    for more in (), ("--resume",):
        with command("train", "dpg", *FLAGS, "--actors", 1, "--out", "run", *more, cwd=tmp_path) as train:
            assert train.wait() == 0, train.output
            assert "the folder hid" not in train.output
        summary = result(tmp_path / "run")
        assert (summary["eval_return"], summary["actor_return"], summary["updates"] > updates) == (7, 7, True)
        updates = summary["updates"]
    assert (summary["network"], summary["env_args"]) == ("nets:Torso", {"pay": "7"})
    assert Checkpoint.load(tmp_path / "run/checkpoint.npz").tensors["policy.0.own.layers.2.weight"].shape == (32, 64)


def torso_named(name):
    return OwnTorso(envs.find("CartPole-v1", network=f"tests.workers.torsos:{name}"))


@pytest.mark.parametrize("name", ["with_options", "by_keyword"])
def test_optional_parameters_keep_their_defaults_unless_they_ask_for_the_space(name):
    assert torso_named(name).width == 3


@pytest.mark.parametrize(("name", "cause"), [("shared", "a new module at each call"), ("Overwriting", "backward pass")])
def test_what_would_go_wrong_only_in_training_is_refused_at_once(name, cause):
    with pytest.raises(Mistake, match=cause):
        torso_named(name), torso_named(name)
