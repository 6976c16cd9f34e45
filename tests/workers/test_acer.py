"""ACER's actor and learner, each on its own."""

import contextlib
import copy
import threading
from itertools import islice

import gymnasium as gym
import pytest
import torch

import tensorbroker as tb
from tensorbroker_workers import envs
from tensorbroker_workers.acer.actor import act, play
from tensorbroker_workers.acer.learner import Learner, learn
from tensorbroker_workers.acer.network import ActorCritic, policy_network
from tensorbroker_workers.acer.rollouts import WEIGHTS, open_queue, open_table
from tensorbroker_workers.acer.settings import Settings
from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.ddp import LearnerGroup
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.options import changed, parse_changes
from tests.helpers import until

ALONE = LearnerGroup(torch.device("cpu"))
pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")

CARTPOLE = envs.find("CartPole-v1")


def uniform(obs):
    return torch.full((len(obs), 2), 0.5)


def first_rollouts(vector, policy=uniform, **settings):
    return next(play(vector, policy, Settings(**settings), seed=0))


def test_rollouts_join_up_and_mark_the_ends_of_episodes_as_a_single_environment_shows_them():
    vector = gym.make_vec("CartPole-v1", 1, vectorization_mode="sync", max_episode_steps=15)
    single = gym.make("CartPole-v1", max_episode_steps=15)
    obs, _ = single.reset(seed=0)
    terminated = truncated = False
    endings = set()

    for batch in islice(play(vector, uniform, Settings(rollout_steps=3), seed=0), 60):
        rollout = {name: field[0].tolist() for name, field in batch.items()}
        for t in range(3):
            assert rollout["obs"][t] == obs.tolist()
            assert rollout["played"][t] == (not terminated and not truncated)
            if rollout["played"][t]:
                obs, reward, terminated, truncated, _ = single.step(rollout["action"][t])
                assert (rollout["reward"][t], rollout["terminated"][t]) == (reward, terminated)
                endings.add((terminated, truncated))
            else:
                (obs, _), terminated, truncated = single.reset(), False, False
        assert rollout["obs"][3] == obs.tolist()
    assert endings >= {(True, False), (False, True)}


def test_actions_are_drawn_with_the_recorded_chances_which_include_repeats():
    def leaning(obs):
        return torch.tensor([0.25, 0.75]).expand(len(obs), 2)

    rollouts = first_rollouts(CARTPOLE.make(3), leaning, rollout_steps=1500, repeat=0.8)
    for repeat, action, behaviour in zip((0, 0.4, 0.8), rollouts["action"], rollouts["behaviour"], strict=True):
        for before in (0, 1):
            chance, after = (1 - repeat) * 0.75 + repeat * before, action[:-1] == before
            assert behaviour[1:][after, 1].tolist() == pytest.approx([chance] * int(after.sum()))
            assert action[1:][after].float().mean().item() == pytest.approx(chance, abs=0.07)


def test_an_actor_sends_its_rollouts_both_ways_with_the_version_that_played_them(client):
    settings = Settings(num_envs=2, rollout_steps=4, repeat=0.0, max_lag=0, capacity=2)
    policy, queue, table = (
        policy_network(CARTPOLE, settings),
        open_queue(client, settings),
        open_table(client, settings),
    )

    def actor():
        with contextlib.suppress(tb.Finished), torch.no_grad():
            act(ActorRun(client, CARTPOLE, seed=0), settings)

    thread = threading.Thread(target=actor, daemon=True)
    thread.start()
    try:
        for favourite in (0, 1):
            until(lambda: len(queue) == settings.queue_capacity)  # rollouts that the next version makes stale
            policy[1].bias.data = 100 * torch.eye(2)[favourite]
            client.weights(WEIGHTS).publish(policy)
            assert (queue.pop()["action"] == favourite).all()
            assert (table.sample(8).data["action"] == favourite).all()
    finally:
        client.finish()
        thread.join()


def test_rollouts_return_to_the_queue_when_their_update_fails(client, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(Learner, "update", fail)
    queue, rollouts = open_queue(client, Settings()), first_rollouts(CARTPOLE.make(2))
    queue.put(rollouts, version=1)
    with pytest.raises(MemoryError):
        learn(LearnerRun(client, CARTPOLE, Plan("acer", CARTPOLE.id, {}), ALONE), Settings())
    assert torch.equal(queue.pop(timeout=10)["obs"], rollouts["obs"])


def test_steps_that_only_reset_teach_nothing():
    rollouts = first_rollouts(CARTPOLE.make(8), rollout_steps=32)
    resets = ~rollouts["played"]
    assert resets.any()
    garbled = rollouts | {"reward": rollouts["reward"] + 1000 * resets, "action": rollouts["action"] ^ resets}

    network = ActorCritic(CARTPOLE, Settings())
    twin = copy.deepcopy(network)
    assert Learner(network, Settings(), ALONE).update(rollouts) == Learner(twin, Settings(), ALONE).update(garbled)
    torch.testing.assert_close(network.state_dict(), twin.state_dict())


def test_the_average_policy_trails_the_policy():
    settings = Settings(average_decay=0.75, policy_learning_rate=0.1)
    learner, rollouts = Learner(ActorCritic(CARTPOLE, settings), settings, ALONE), first_rollouts(CARTPOLE.make(8))
    expected = copy.deepcopy(learner.network.policy.state_dict())
    for _ in range(3):
        learner.update(rollouts)
        for name, now in learner.network.policy.state_dict().items():
            expected[name] = 0.75 * expected[name] + 0.25 * now
    torch.testing.assert_close(learner.average.state_dict(), expected)


def test_the_trust_region_resists_a_push_further_from_the_average_policy():
    rollouts = first_rollouts(CARTPOLE.make(8), repeat=0.0)
    rollouts["reward"] = -100.0 * (rollouts["action"] == 0)

    def push(delta):
        settings = Settings(delta=delta, gamma=0.0, max_grad_norm=1e9)
        learner = Learner(ActorCritic(CARTPOLE, settings), settings, ALONE)
        bias = learner.network.policy[1].bias
        bias.data[0] = -3  # the average stays uniform
        learner.update(rollouts)
        return bias.grad[0].item()

    assert 0 < push(delta=1.0) < push(delta=1e9) / 10


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
def test_the_critic_counts_on_more_after_a_truncation_but_not_after_a_termination(terminates, value):
    """Every episode is one step that pays 1, from and to the same observation."""
    if terminates:
        vector = gym.make_vec("tests.workers.toys:Lottery-v0", 4, failures=1.0)
    else:
        vector = gym.make_vec("tests.workers.toys:Certain-v0", 4, max_episode_steps=1)
    settings = Settings(gamma=0.5, width=8)
    learner = Learner(ActorCritic(envs.find("tests.workers.toys:Certain-v0"), settings), settings, ALONE)
    rollouts = first_rollouts(vector, repeat=0.0)
    assert [learner.update(rollouts)["q"] for _ in range(60)][-1] == pytest.approx(value, abs=0.05)


def test_an_update_takes_images():
    env = envs.Env("Pictures", gym.spaces.Box(0, 255, (10, 10, 3), "uint8"), actions=2, threshold=None)
    network, rollouts = ActorCritic(env, Settings()), first_rollouts(CARTPOLE.make(2))
    rollouts["obs"] = torch.randint(256, (*rollouts["obs"].shape[:2], 10, 10, 3), dtype=torch.uint8)
    Learner(network, Settings(), ALONE).update(rollouts)
    assert len(network.policy(rollouts["obs"][0])[:, 0].unique()) > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("average_decay=1.5", "average_decay must be between 0 and 1"),
        ("replay_ratio=-1", "replay_ratio can't be negative"),
        ("truncation=0", "truncation must be positive"),
    ],
)
def test_a_bad_setting_is_named(change, message):
    with pytest.raises(Mistake, match=message):
        changed(Settings(), parse_changes((change,)))
