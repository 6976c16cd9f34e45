"""R2D2's actor, learner and evaluation, each against the plain loops of `r2d2_model`."""

import copy
from dataclasses import asdict, replace
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker_workers import cartpole, envs
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.ddp import LearnerGroup
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.evaluation import Evaluator
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.networks import NO_ACTION
from tensorbroker_workers.options import changed, parse_changes
from tensorbroker_workers.q_learning.acting import Explorer
from tensorbroker_workers.r2d2 import ALGORITHM
from tensorbroker_workers.r2d2.actor import act, play
from tensorbroker_workers.r2d2.learner import learn
from tensorbroker_workers.r2d2.network import RecurrentQNetwork
from tensorbroker_workers.r2d2.settings import Settings
from tensorbroker_workers.r2d2.table import open_table
from tests.helpers import until
from tests.workers.acting import acting
from tests.workers.r2d2_model import errors_of, priority_of, replayed, unpadded
from tests.workers.toys import Clock

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")

SMALL = Settings(
    burn_in=2, unroll=4, stride=2, n_step=2, width=8, num_envs=4, send_every=5, min_size=200, alpha=1.0, epsilon=1.0
)


@pytest.fixture
def env():
    return envs.find("tests.workers.toys:Clock-v0")


@pytest.fixture
def network(env):
    """Its weights are large, so that its state and each of its inputs sway its values."""
    network = RecurrentQNetwork(env, SMALL)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.7)
    return network


@pytest.fixture
def sample(client, env, network):
    """Windows that an actor has sent."""
    client.weights("policy").publish(network)
    with acting(act, client, env, SMALL):
        return open_table(client, env, SMALL).sample(150, device="cpu")


def test_a_window_holds_consecutive_steps_of_one_episode_each_with_what_led_to_it(sample):
    endings = set()
    for steps in unpadded(sample.data, sample.mask):
        start, final, _ = steps[0]["obs"].tolist()
        assert start % SMALL.stride == 0
        assert len(steps) == min(SMALL.length, final + 1 - start)
        for time, step in enumerate(steps, int(start)):
            action = step["action"].item()
            assert step["obs"].tolist() == [time, final, action]
            assert step["reward"] == (time + action if time else 0)
            assert step["terminated"] == (time == final and final % 2 == 0)
            if time == final:
                endings.add(step["terminated"].item())
    assert endings == {True, False}


def test_the_stored_state_is_the_one_before_its_step_and_is_zero_when_an_episode_starts(sample, network):
    for steps in unpadded(sample.data, sample.mask)[:40]:
        stored = torch.stack([step["state"] for step in steps]).float()
        assert stored[0].any() == (steps[0]["obs"][0] > 0)
        torch.testing.assert_close(stored, torch.stack(replayed(network, steps)[1]), rtol=0, atol=0.01)


def test_an_actor_gives_each_window_its_priority_under_the_published_weights(sample, network):
    expected = []
    for steps in unpadded(sample.data, sample.mask)[:60]:
        q, _ = replayed(network, steps)
        expected.append(priority_of(errors_of(steps, q, q, SMALL), SMALL))
    scale = sample.probabilities[:60] / torch.tensor(expected)
    torch.testing.assert_close(scale, scale.median().expand(60), rtol=0.02, atol=0)


def test_an_actor_follows_new_weights(client, env, network):
    settings = replace(SMALL, capacity=200, epsilon=0.0, samples_per_insert=0.0)
    replay = open_table(client, env, settings)

    def actions():
        drawn = replay.sample(32)
        return set(drawn.data["action"][drawn.mask].tolist()) - {NO_ACTION}

    with acting(act, client, env, settings):
        for favourite in (0, 1):
            network.advantage.bias.data = 100 * torch.eye(2)[favourite]
            client.weights("policy").publish(network)
            until(lambda: actions() == {favourite})  # noqa: B023


@torch.no_grad()
def test_a_cell_too_large_for_float16_is_stored_as_a_finite_number(env, network, monkeypatch):
    monkeypatch.setattr(network, "advance", lambda _, state: (torch.zeros(4, 2), state + 1e5))
    _, second = islice(play(env.make(4), network, Explorer(SMALL, 0), 0), 2)
    assert second["state"].unique().tolist() == [65_504]


class OneUpdate(LearnerRun):
    """Gives the learner a network and a different target, keeps its first sample and loss, and then stops it."""

    def __init__(self, client, env, settings, network, target):
        group = LearnerGroup(torch.device("cpu"))
        super().__init__(client, env, Plan("r2d2", env.id, asdict(settings)), group)
        self.given, self.samples = (network, target), []
        group.lockstep = lambda batches: (self.samples.append(each) or each for each in batches)

    def start(self, policy, optimizer, target):
        for own, given in zip((policy, target), self.given, strict=True):
            own.load_state_dict(given.state_dict())
        super().start(policy, optimizer, target=target)

    def step(self, loss, q):
        if self.updates:
            raise tb.Finished
        self.loss = loss
        super().step(loss=loss, q=q)


@pytest.mark.parametrize("burn_in", [0, 2])
def test_the_learner_replays_each_window_from_its_stored_state_with_both_networks(client, env, network, burn_in):
    settings = replace(SMALL, burn_in=burn_in, min_size=1, batch_size=40, samples_per_insert=0.0)
    target, stale = copy.deepcopy(network), RecurrentQNetwork(env, settings)
    for parameter in target.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    replay = open_table(client, env, settings)
    with torch.no_grad(), replay.stream(num_envs=4) as stream:
        for step in islice(play(env.make(4), stale, Explorer(settings, 0), 0), 30):
            del step["q"]
            stream.add(step, last=step.pop("last"), priorities=1 + torch.rand(4))

    run = OneUpdate(client, env, settings, network, target)
    run.run_loop(lambda: learn(run, settings))
    first, loss, expected = run.samples[0], 0, {}
    for steps, weight, number in zip(unpadded(first.data, first.mask), first.weights, first.ids.tolist(), strict=True):
        errors = errors_of(steps, replayed(network, steps)[0], replayed(target, steps)[0], settings)
        loss += weight.item() * sum(error**2 / 2 for error in errors) / (settings.batch_size * settings.unroll)
        expected[number] = priority_of(errors, settings)
    assert run.loss == pytest.approx(loss, rel=1e-4)

    later = replay.sample(2_000)
    chances = dict(zip(later.ids.tolist(), later.probabilities.tolist(), strict=True))
    scales = [expected[number] / chances[number] for number in expected.keys() & chances.keys()]
    assert len(scales) > 10
    assert scales == pytest.approx([scales[0]] * len(scales), rel=1e-3)


def test_evaluation_keeps_each_episodes_state_while_the_others_end(env, network, monkeypatch):
    def alone(final):
        state, total = torch.zeros(1, network.state_size), 0
        action, reward = NO_ACTION, 0
        for time in range(final):
            step = {"obs": [[time, final, action]], "action": [action], "reward": [reward]}
            chosen, state = network.decide({name: torch.tensor(field) for name, field in step.items()}, state)
            action = chosen.item()
            reward = time + 1 + action
            total += reward
        return total

    def decide(step, state, decide=network.decide):
        """The action follows the state's fine detail, so that any other state would soon show."""
        _, state = decide(step, state)
        return (state.sum(dim=1) * 20).long() % 2, state

    finals = [7, 1, 12, 3, 12, 9]
    lengths = iter(finals)
    monkeypatch.setattr(Clock, "draw_length", lambda clock: 1 if hasattr(clock, "final") else next(lengths))
    monkeypatch.setattr(network, "decide", decide)
    returns = Evaluator(env, seed=0, target=None).play(network, len(finals))
    assert returns.tolist() == [alone(final) for final in finals]


@pytest.mark.parametrize(
    ("name", "frame_dims"),
    [pytest.param("ALE/Pong-v5", 2, marks=pytest.mark.system), ("tests.workers.toys:Camera-v0", 3)],
)
def test_screens_reach_the_learner_as_bytes_through_a_table_of_frames(client, name, frame_dims):
    env = envs.find(name)
    settings = replace(ALGORITHM.preset(None, env), num_envs=1, width=4, capacity=1_000, min_size=1)
    replay = open_table(client, env, settings)
    client.weights("policy").publish(RecurrentQNetwork(env, settings))
    with acting(act, client, env, settings):
        windows = replay.sample(2, device="cpu").data
        assert replay.settings["frames"] == {"obs": frame_dims}
    assert (windows["obs"].dtype, windows["obs"].shape) == (torch.uint8, (2, 125, *env.observations.shape))


def test_the_provided_cartpole_is_the_usual_one_without_its_velocities():
    env = envs.find(cartpole.ID)
    assert (env.observations.shape, env.threshold, gym.spec(env.id).max_episode_steps) == ((2,), 475, 500)
    hidden, whole = gym.make(env.id), gym.make("CartPole-v1")
    np.testing.assert_array_equal(hidden.reset(seed=3)[0], whole.reset(seed=3)[0][[0, 2]])
    for action in (0, 0, 1):
        np.testing.assert_array_equal(hidden.step(action)[0], whole.step(action)[0][[0, 2]])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("burn_in=-1", "burn_in can't be negative"),
        ("stride=0", "stride must be positive"),
        ("max_share=2", "max_share must be between 0 and 1"),
        ("stride=13", r"unroll 16 is less than burn_in 4 \+ stride 13"),
        ("capacity=399 min_size=1", "can't hold a window of 25 steps for each of 16 environments"),
        ("clip_rewards=1", "no setting 'clip_rewards'"),
    ],
)
def test_a_bad_setting_is_named(changes, message):
    with pytest.raises(Mistake, match=message):
        changed(Settings(), parse_changes(tuple(changes.split())))
