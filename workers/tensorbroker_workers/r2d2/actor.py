"""An actor: plays with a recent copy of the network, and streams its steps with their windows' first priorities."""

from collections.abc import Iterator, Mapping
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.envs import Envs
from tensorbroker_workers.networks import NO_ACTION
from tensorbroker_workers.q_learning.acting import Explorer, follow
from tensorbroker_workers.r2d2.network import RecurrentQNetwork
from tensorbroker_workers.r2d2.settings import Settings
from tensorbroker_workers.r2d2.table import open_table
from tensorbroker_workers.r2d2.targets import after_burn_in, priorities, td_errors

_STORED = ("obs", "action", "reward", "terminated", "state")
_SCORED = ("action", "reward", "terminated", "last", "q")
_LARGEST = torch.finfo(torch.float16).max  # An LSTM's cell can grow by 1 at every step.


def act(run: ActorRun, settings: Settings) -> None:
    replay = open_table(run.client, run.env, settings)
    network = RecurrentQNetwork(run.env, settings)
    envs = run.make_envs(settings.num_envs)
    weights = follow(run.client, network)
    steps = play(envs, network, Explorer(settings, run.seed), run.seed)

    # A step is held back until the window that starts at it is complete, since it carries that window's priority.
    held = list(islice(steps, settings.length - 1))
    with replay.stream(num_envs=envs.num_envs) as stream:
        while True:
            weights.load_into(network)
            held += islice(steps, settings.send_every)
            first = first_priorities(_stack(held, _SCORED), settings)
            ready, held = _stack(held[: settings.send_every], (*_STORED, "last")), held[settings.send_every :]
            last = ready.pop("last")
            # Only one message is in flight: an actor far ahead of the rate limiter would play with stale weights.
            replay.flush()
            stream.extend(ready, last=last.numpy(), priorities=first)


def play(envs: Envs, network: RecurrentQNetwork, explorer: Explorer, seed: int) -> Iterator[dict[str, Tensor]]:
    """One step of every environment, again and again: the table's fields, with `last` and the network's `q`."""
    obs, _ = envs.reset(seed=seed)
    action, reward = np.full(envs.num_envs, NO_ACTION, np.int64), np.zeros(envs.num_envs)
    terminated = last = np.zeros(envs.num_envs, bool)
    state = torch.zeros(envs.num_envs, network.state_size)
    while True:
        seen = {
            "obs": obs,
            "action": action,
            "reward": reward.astype(np.float32),
            "terminated": terminated,
            "last": last,
        }
        step = {name: torch.as_tensor(field) for name, field in seen.items()}
        q, next_state = network.advance(step, state)
        yield step | {"state": state.clamp(-_LARGEST, _LARGEST).half(), "q": q}

        action = explorer.choose(q.numpy())
        obs, reward, terminated, truncated, _ = envs.step(action)
        # An environment whose last step was the one before has only reset now, whatever the action.
        action, state = np.where(last, NO_ACTION, action), next_state.masked_fill(step["last"][:, None], 0)
        last = terminated | truncated


def first_priorities(steps: Mapping[str, Tensor], settings: Settings) -> Tensor:
    """The priority of the window at each step that has `length - 1` more after it. All are [step, environment].

    The values that chose the actions stand in for the target network's too, so this costs no pass of its own.
    """
    windows = {name: field.unfold(0, settings.length, 1).movedim(-1, 2).flatten(0, 1) for name, field in steps.items()}
    last = windows.pop("last")
    windows["mask"] = last.cumsum(dim=1) == last  # No step before this one was an episode's last.
    learned = after_burn_in(windows, settings)
    errors, acted = td_errors(learned, learned["q"], learned["q"], settings)
    return priorities(errors, acted, settings).view(-1, steps["last"].shape[1])


def _stack(steps: list[dict[str, Tensor]], names: tuple[str, ...]) -> dict[str, Tensor]:
    return {name: torch.stack([step[name] for step in steps]) for name in names}
