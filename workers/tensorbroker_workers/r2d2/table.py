"""The table of steps that the actors and the learner share. It stores each step once, and is sampled in windows.

A step is what an environment returned, with the action that led to it:

- `obs` and `reward`.
- `action`, which is `NO_ACTION` in an episode's first step.
- `terminated`. An episode that was cut short is not terminated: its last observation has a value.
- `state`, the actor's recurrent state before it saw this step, as float16.
"""

import tensorbroker as tb
from tensorbroker_workers.envs import Env
from tensorbroker_workers.q_learning.resources import open_prioritized
from tensorbroker_workers.r2d2.settings import Settings


def open_table(client: tb.Client, env: Env, settings: Settings) -> tb.Replay:
    """Padding keeps the windows that an episode's end cuts short, so short episodes are learned from too."""
    return open_prioritized(client, env, settings, ["obs"], length=settings.length, stride=settings.stride, pad=True)
