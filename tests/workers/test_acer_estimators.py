"""ACER's arithmetic, against the paper's equations written as plain loops."""

import itertools

import pytest
import torch

from tensorbroker_workers.acer.estimators import entropy_gradient, policy_gradient, retrace, trust_region

ROLLOUTS, STEPS, ACTIONS = 8, 12, 3
EVERY_STEP = list(itertools.product(range(ROLLOUTS), range(STEPS)))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def numbers(*shape):
    return torch.randn(shape, dtype=torch.float64)


def distributions(*shape):
    return (2 * numbers(*shape, ACTIONS)).softmax(dim=-1)


def random_rollouts():
    """With episodes that terminate and episodes that are cut short, each followed by its reset."""
    terminated = torch.zeros(ROLLOUTS, STEPS, dtype=torch.bool)
    truncated, played = terminated.clone(), ~terminated
    for i, t in EVERY_STEP:
        played[i, t] = not (terminated[i, t - 1] or truncated[i, t - 1])
        if played[i, t]:
            terminated[i, t], truncated[i, t] = torch.rand(2) < 0.15
    assert (terminated & ~truncated).any() and (truncated & ~terminated).any()
    return {
        "action": torch.randint(ACTIONS, (ROLLOUTS, STEPS)),
        "reward": numbers(ROLLOUTS, STEPS),
        "behaviour": distributions(ROLLOUTS, STEPS),
        "terminated": terminated,
        "truncated": truncated,
        "played": played,
    }


@pytest.mark.parametrize("trace_decay", [1.0, 0.7, 0.0])
def test_retrace_is_the_traced_sum_of_td_errors_to_the_end_of_the_episode(trace_decay):
    rollouts, gamma = random_rollouts(), 0.5
    probs, q = distributions(ROLLOUTS, STEPS + 1), numbers(ROLLOUTS, STEPS + 1, ACTIONS)
    targets = retrace(rollouts, probs, q, gamma, trace_decay)

    for i, start in EVERY_STEP:
        if not rollouts["played"][i, start]:
            continue
        expected, trace = float(q[i, start, rollouts["action"][i, start]]), 1.0
        for t in range(start, STEPS):
            a = rollouts["action"][i, t]
            if t > start:
                trace *= gamma * trace_decay * min(1, probs[i, t, a] / rollouts["behaviour"][i, t, a])
            ahead = 0 if rollouts["terminated"][i, t] else sum(probs[i, t + 1] * q[i, t + 1])
            expected += trace * (rollouts["reward"][i, t] + gamma * ahead - q[i, t, a])
            if rollouts["terminated"][i, t] or rollouts["truncated"][i, t]:
                break
        assert targets[i, start].item() == pytest.approx(float(expected))


@pytest.mark.parametrize("truncation", [0.5, 10.0])
def test_the_policy_gradient_is_that_of_the_truncated_and_corrected_objective(truncation):
    rollouts, targets = random_rollouts(), numbers(ROLLOUTS, STEPS)
    probs, q = distributions(ROLLOUTS, STEPS), numbers(ROLLOUTS, STEPS, ACTIONS)
    assert (probs / rollouts["behaviour"] > truncation).any()

    variable, objective = probs.clone().requires_grad_(), 0
    for i, t in EVERY_STEP:
        value = sum(probs[i, t] * q[i, t])
        for a in range(ACTIONS):
            weight, log_prob = probs[i, t, a] / rollouts["behaviour"][i, t, a], variable[i, t, a].log()
            objective += max(0, (weight - truncation) / weight) * probs[i, t, a] * (q[i, t, a] - value) * log_prob
            if a == rollouts["action"][i, t]:
                objective += min(truncation, weight) * (targets[i, t] - value) * log_prob
    objective.backward()
    torch.testing.assert_close(policy_gradient(rollouts, probs, q, targets, truncation), variable.grad)


@pytest.mark.parametrize("truncation", [0.1, 1.0, 10.0])
def test_with_a_true_critic_the_correction_leaves_no_bias(truncation):
    behaviour, probs, q = distributions(20), distributions(20), numbers(20, ACTIONS)
    mean = 0
    for a in range(ACTIONS):
        rollouts = {"action": torch.full((20,), a), "behaviour": behaviour}
        mean += behaviour[:, a, None] * policy_gradient(rollouts, probs, q, q[:, a], truncation)
    torch.testing.assert_close(mean, q - (probs * q).sum(dim=-1, keepdim=True))


def test_the_entropy_gradient_is_autograds():
    probs = distributions(20).requires_grad_()
    (-probs * probs.log()).sum().backward()
    torch.testing.assert_close(entropy_gradient(probs.detach()), probs.grad)


@pytest.mark.parametrize("delta", [0.0, 1.0])
def test_the_trust_region_projects_just_the_gradients_that_leave_it(delta):
    gradient, probs, average = 3 * numbers(50, ACTIONS), distributions(50), distributions(50)
    trusted = trust_region(gradient, probs, average, delta)

    projected = 0
    for g, z, now, before in zip(gradient, trusted, probs, average, strict=True):
        now = now.clone().requires_grad_()
        (k,) = torch.autograd.grad(sum(before[a] * (before[a] / now[a]).log() for a in range(ACTIONS)), now)
        if k @ g <= delta:
            assert z.equal(g)
        else:
            projected += 1
            assert (k @ z).item() == pytest.approx(delta, abs=1e-6)
            torch.testing.assert_close(z, g - (k @ g - delta) / (k @ k) * k)
    assert 0 < projected < 50


def test_probabilities_of_zero_leave_everything_finite():
    rollouts = random_rollouts()
    probs, behaviour, average = torch.eye(ACTIONS)[torch.randint(ACTIONS, (3, ROLLOUTS, STEPS + 1))]
    rollouts |= {"behaviour": behaviour[:, :-1], "reward": rollouts["reward"].float()}
    q = 1000 * torch.randn(probs.shape)

    targets = retrace(rollouts, probs, q, 0.99, 1.0)
    probs, q, average = probs[:, :-1], q[:, :-1], average[:, :-1]
    gradient = policy_gradient(rollouts, probs, q, targets, 10.0) + entropy_gradient(probs)
    assert trust_region(gradient, probs, average, 1.0).isfinite().all()
