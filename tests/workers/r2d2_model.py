"""R2D2's errors and priorities for one window, in plain loops over a list of steps that has no padding."""

import math

import torch

from tensorbroker_workers.networks import NO_ACTION
from tensorbroker_workers.q_learning.resources import MIN_PRIORITY


def squash(value):
    return math.copysign(math.sqrt(abs(value) + 1) - 1, value) + 0.001 * value


def expand(value):
    """The inverse, as the paper gives it."""
    return math.copysign(((math.sqrt(1 + 0.004 * (abs(value) + 1.001)) - 1) / 0.002) ** 2 - 1, value)


def errors_of(steps, q, target_q, settings):
    start, errors = 0 if steps[0]["action"] == NO_ACTION else settings.burn_in, []
    for now in range(start, min(start + settings.unroll, len(steps) - 1)):
        end = min(now + settings.n_step, len(steps) - 1)
        total = sum(settings.gamma**k * float(step["reward"]) for k, step in enumerate(steps[now + 1 : end + 1]))
        if not steps[end]["terminated"]:
            total += settings.gamma ** (end - now) * expand(float(target_q[end][q[end].argmax()]))
        errors.append(squash(total) - float(q[now][steps[now + 1]["action"]]))
    return errors


def priority_of(errors, settings):
    if not errors:
        return 0.0
    sizes = [abs(error) for error in errors]
    return settings.max_share * max(sizes) + (1 - settings.max_share) * sum(sizes) / len(sizes) + MIN_PRIORITY


@torch.no_grad()
def replayed(network, steps):
    """The Q-values at each step and the state before it, one step at a time from the first's stored state."""
    q, states = [], [steps[0]["state"].float()]
    for step in steps:
        values, state = network.advance({name: field[None] for name, field in step.items()}, states[-1][None])
        q.append(values[0])
        states.append(state[0])
    return q, states[:-1]


def unpadded(data, mask):
    """Each window of a batch as a list of its steps."""
    counts = enumerate(mask.sum(dim=1).tolist())
    return [[{name: field[row, at] for name, field in data.items()} for at in range(count)] for row, count in counts]
