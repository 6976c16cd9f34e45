"""The replay table that the actors and the learner share, in Ape-X DQN and in DPG."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorbroker as tb
from tensorbroker_workers.envs import Env
from tensorbroker_workers.q_learning.resources import MIN_PRIORITY, open_prioritized
from tensorbroker_workers.q_learning.settings import SharedSettings


def open_table(client: tb.Client, env: Env, settings: SharedSettings) -> tb.Replay:
    """Each item is one n-step transition."""
    return open_prioritized(client, env, settings, ["obs", "next_obs"])


def priorities(td_errors: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.abs(td_errors) + MIN_PRIORITY)
