import numpy as np
import pytest
import torch
from gymnasium import spaces

from tensorbroker_workers import envs
from tensorbroker_workers.apex.table import open_table
from tensorbroker_workers.dpg.actor import act
from tensorbroker_workers.dpg.learner import policy_gain
from tensorbroker_workers.dpg.network import PolicyAndCritic
from tensorbroker_workers.dpg.settings import Settings
from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.q_learning.resources import MIN_PRIORITY
from tests.helpers import until
from tests.workers.acting import acting
from tests.workers.commands import LEVER, MADE

pytestmark = pytest.mark.usefixtures("seeded_on_one_thread")


@pytest.mark.parametrize(
    ("space", "middle"),
    [
        (spaces.Box(-2, 2, (1,)), [0]),
        (spaces.Box(np.array([[0.1, -7], [3, 3]]), np.array([[0.7, -1], [3, 4]]), dtype=np.float64), [0.4, -4, 3, 3.5]),
        (spaces.Box(1, 2, ()), [1.5]),
        (spaces.Box(0, 254, (2,), np.uint8), [127, 127]),
    ],
)
def test_actions_span_the_bounds_in_the_spaces_own_shape_and_dtype(space, middle):
    env = envs.find(MADE, {"actions": space})
    vector = env.make(3)
    vector.reset(seed=0)
    vector.step(np.float32([[-1], [0], [1]]).repeat(env.actions, axis=1))
    low, half, high = (each.unwrapped.action for each in vector.unwrapped.envs)
    assert (half.shape, half.dtype) == (space.shape, space.dtype)
    assert (low.tolist(), high.tolist()) == (space.low.tolist(), space.high.tolist())
    assert half.ravel().tolist() == pytest.approx(middle)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        (spaces.Box(0, np.inf, (2,)), "without bounds"),
        (spaces.Box(np.finfo(np.float32).min, 1, (2,)), "without bounds"),
        (spaces.Dict(arm=spaces.Box(0, 1)), "has Dict actions"),
    ],
)
def test_actions_that_cannot_be_scaled_are_refused(space, message):
    with pytest.raises(Mistake, match=message):
        envs.find(MADE, {"actions": space})


def test_the_slope_gives_the_policy_the_gradient_of_q_and_the_critic_none():
    network, obs = PolicyAndCritic(envs.find("Pendulum-v1"), Settings(width=8)), torch.randn(5, 3)
    expected = torch.autograd.grad(network.critic(obs, network.policy(obs)).sum(), [*network.policy.parameters()])
    _, chosen, slope = network(obs, torch.zeros(5, 1))
    (slope * chosen).sum().backward()
    torch.testing.assert_close([each.grad for each in network.policy.parameters()], list(expected))
    assert all(each.grad is None for each in network.critic.parameters())


def test_a_push_is_clipped_fades_towards_a_bound_and_turns_back_beyond_it():
    action = torch.tensor([[0.0, 0.5, 1.0, 1.5, 1.0]], requires_grad=True)
    policy_gain(action, torch.tensor([[9.0, 0.5, 1.0, 1.0, -1.0]])).backward()
    assert action.grad.tolist() == [[1, 0.25, 0, -0.5, -2]]


def test_an_actor_adds_noise_and_gives_each_transition_its_td_error_under_the_published_weights(client):
    env, settings = envs.find("Pendulum-v1"), Settings(width=8, min_size=500, alpha=1.0, noise=0.2, send_every=2)
    network = PolicyAndCritic(env, settings).requires_grad_(False)
    client.weights("policy").publish(network)
    with acting(act, client, env, settings):
        sample = open_table(client, env, settings).sample(512, device="cpu")

    batch = sample.data
    assert (batch["action"] - network.policy(batch["obs"])).std() == pytest.approx(0.2, rel=0.25)
    next_q = network.critic(batch["next_obs"], network.policy(batch["next_obs"]))
    td_errors = batch["reward"] + 0.98**3 * next_q - network.critic(batch["obs"], batch["action"])
    scale = sample.probabilities / (td_errors.abs() + MIN_PRIORITY)
    torch.testing.assert_close(scale, scale.mean().expand(512), rtol=1e-3, atol=0)


def test_an_actor_follows_new_weights_and_stays_within_the_bounds(client):
    env, settings = envs.find(LEVER), Settings(width=4, min_size=128, capacity=128, samples_per_insert=0.0, noise=0.1)
    network, replay = PolicyAndCritic(env, settings), open_table(client, env, settings)
    with acting(act, client, env, settings):
        for sign in (-1, 1):
            network.policy[1].bias.data.fill_(100 * sign)
            client.weights("policy").publish(network)
            until(lambda: (sign * replay.sample(64).data["action"] > 0).all())  # noqa: B023
        assert replay.sample(64).data["action"].max() == 1


def test_screens_reach_the_learner_as_bytes_through_a_table_of_frames(client):
    env = envs.find(MADE, {"observations": spaces.Box(0, 255, (40, 48, 3), np.uint8), "actions": spaces.Box(0, 1)})
    settings = Settings(width=4, num_envs=1, capacity=100, min_size=4, samples_per_insert=1.0)
    network, replay = PolicyAndCritic(env, settings), open_table(client, env, settings)
    client.weights("policy").publish(network)
    with acting(act, client, env, settings):
        batch = replay.sample(4, device="cpu").data
        assert replay.settings["frames"] == {"obs": 3, "next_obs": 3}
    assert batch["obs"].dtype == torch.uint8
    assert [each.shape for each in network(batch["obs"], batch["action"])] == [(4,), (4, 1), (4, 1)]
