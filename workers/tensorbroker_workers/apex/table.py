"""The replay table that the actors and the learner share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorbroker as tb
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.envs import Env

MIN_PRIORITY = 1e-4  # The broker never draws a priority of zero.


def open_table(client: tb.Client, env: Env, settings: Settings) -> tb.Replay:
    """Every process passes the same settings, so whichever comes first creates the table, after a restart too."""
    return client.replay(
        "experience",
        capacity=settings.capacity,
        min_size=settings.min_size,
        alpha=settings.alpha,
        samples_per_insert=settings.samples_per_insert or None,
        frames={"obs": env.frame_dims, "next_obs": env.frame_dims} if env.frame_dims else None,
    )


def priorities(td_errors: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.abs(td_errors) + MIN_PRIORITY)
