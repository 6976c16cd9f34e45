"""ACER's arithmetic. Tensors are [rollout, step], or [rollout, step, action].

The policy's gradients are taken with respect to its probabilities, one for each step, and point uphill. That is what
makes the trust region cheap: it is solved step by step, before a single backward pass through the network.
"""

from torch import Tensor

from tensorbroker_workers.acer.rollouts import Rollouts

TINY = 1e-8  # No smaller probability is divided by, since a softmax can round to zero.


def retrace(rollouts: Rollouts, probs: Tensor, q: Tensor, gamma: float, trace_decay: float) -> Tensor:
    """The target for the value of each action taken. `probs` and `q` cover every observation, the last included.

    target[t] = reward[t] + gamma * (V[t+1] + trace[t+1] * (target[t+1] - Q[t+1]))
    trace[t]  = trace_decay * min(1, importance weight[t])

    A step that only resets has no trace, so no target reaches into the next episode.
    """
    action = rollouts["action"]
    values = (probs * q).sum(dim=-1)
    q_taken = taken(q[:, :-1], action)
    weights = taken(probs[:, :-1], action) / taken(rollouts["behaviour"], action).clamp(min=TINY)
    traces = trace_decay * weights.clamp(max=1) * rollouts["played"]
    discounts = gamma * ~rollouts["terminated"]

    targets = rollouts["reward"] + discounts * values[:, 1:]
    for t in reversed(range(1, action.shape[1])):
        targets[:, t - 1] += discounts[:, t - 1] * traces[:, t] * (targets[:, t] - q_taken[:, t])
    return targets


def policy_gradient(rollouts: Rollouts, probs: Tensor, q: Tensor, targets: Tensor, truncation: float) -> Tensor:
    """Importance sampling with weights w = probs / behaviour capped at c, and the correction that removes its bias.

    min(c, w[a]) * (target - V) * grad log probs[a]                       for the action taken
    + max(0, 1 - c / w[a]) * probs[a] * (Q[a] - V) * grad log probs[a]    for every action
    """
    action, probs = rollouts["action"], probs.clamp(min=TINY)
    values = (probs * q).sum(dim=-1)
    weights = probs / rollouts["behaviour"].clamp(min=TINY)
    sampled = taken(weights, action).clamp(max=truncation) * (targets - values) / taken(probs, action)
    correction = (1 - truncation / weights).clamp(min=0) * (q - values[..., None])
    return correction.scatter_add(-1, action[..., None], sampled[..., None])


def entropy_gradient(probs: Tensor) -> Tensor:
    return -1 - log(probs)


def trust_region(gradient: Tensor, probs: Tensor, average: Tensor, delta: float) -> Tensor:
    """The nearest vector z to `gradient` with k . z <= delta, where k is the gradient of KL(average || probs)."""
    k = -average / probs.clamp(min=TINY)
    excess = ((k * gradient).sum(dim=-1, keepdim=True) - delta).clamp(min=0)
    return gradient - excess / k.square().sum(dim=-1, keepdim=True) * k


def taken(per_action: Tensor, action: Tensor) -> Tensor:
    return per_action.gather(-1, action[..., None]).squeeze(-1)


def log(probs: Tensor) -> Tensor:
    return probs.clamp(min=TINY).log()
