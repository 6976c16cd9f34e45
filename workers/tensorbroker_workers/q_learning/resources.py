"""What the actors and the learner share through the broker: the weights, and one prioritized table."""

from typing import Any

import tensorbroker as tb
from tensorbroker_workers.envs import Env
from tensorbroker_workers.q_learning.settings import SharedSettings

WEIGHTS = "policy"
MIN_PRIORITY = 1e-4  # The broker never draws a priority of zero.


def open_prioritized(
    client: tb.Client, env: Env, settings: SharedSettings, observations: list[str], **more: Any
) -> tb.Replay:
    """Every process passes the same settings, so whichever comes first creates the table, after a restart too.

    `observations` names the fields that hold them, which are stored as frames if they are screens.
    """
    return client.replay(
        "experience",
        capacity=settings.capacity,
        min_size=settings.min_size,
        alpha=settings.alpha,
        samples_per_insert=settings.samples_per_insert or None,
        frames=dict.fromkeys(observations, env.frame_dims) if env.frame_dims else None,
        **more,
    )
