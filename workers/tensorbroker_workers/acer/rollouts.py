"""What actors send, and the queue and the table that carry it.

Every process passes the same settings, so whichever comes first creates each of them, after a restart too.
"""

from typing import TypedDict

from torch import Tensor

import tensorbroker as tb
from tensorbroker_workers.acer.settings import Settings

WEIGHTS = "policy"


class Rollouts(TypedDict):
    """A batch of runs of consecutive steps, which cross the ends of episodes. Each field starts [rollout, step].

    When an episode ends, the next observation is its last one, and the step from there only resets the environment.
    """

    obs: Tensor
    """There is one more observation than there are steps: the last is where the rollout ends."""
    action: Tensor
    reward: Tensor
    behaviour: Tensor
    """The probability that the actor gave to each action."""
    terminated: Tensor
    """Nothing follows this step. An episode that was cut short is not terminated: its last observation has a value."""
    played: Tensor
    """False for a step that only resets."""


def open_queue(client: tb.Client, settings: Settings) -> tb.Queue:
    """Each item is one actor's batch. A full queue holds the actors back, which keeps their rollouts fresh."""
    return client.queue("rollouts", capacity=settings.queue_capacity, weights=WEIGHTS, max_lag=settings.max_lag)


def open_table(client: tb.Client, settings: Settings) -> tb.Replay:
    """Each item is one rollout. There is no `min_size`: a learner that waited for it would leave the queue full."""
    return client.replay("experience", capacity=settings.capacity)
