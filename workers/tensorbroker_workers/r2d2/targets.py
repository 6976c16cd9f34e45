"""From windows and their Q-values to errors and priorities. The actors and the learner both use this.

Every tensor starts [window, step], and `mask` is false after an episode's end. The action taken at a step, and its
reward, are in the step after it.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from tensorbroker_workers.networks import NO_ACTION
from tensorbroker_workers.q_learning.resources import MIN_PRIORITY
from tensorbroker_workers.q_learning.values import double_q
from tensorbroker_workers.r2d2.settings import Settings

SLOPE = 1e-3  # This linear term of `rescale` bounds the slope of its inverse.


def rescale(values: Tensor) -> Tensor:
    """Squashes values to about their square roots, so that rewards of any size need no clipping."""
    return values.sign() * ((values.abs() + 1).sqrt() - 1) + SLOPE * values


def unscale(values: Tensor) -> Tensor:
    """The inverse of `rescale`. The usual form of this root subtracts near-equal numbers, and float32 loses it."""
    size = values.abs() + 1 + SLOPE
    root = 2 * size / (1 + (1 + 4 * SLOPE * size).sqrt())
    return values.sign() * (root.square() - 1)


def starts_episode(windows: Mapping[str, Tensor]) -> Tensor:
    return windows["action"][:, 0] == NO_ACTION


def after_burn_in(windows: Mapping[str, Tensor], settings: Settings) -> dict[str, Tensor]:
    """The `unroll + n_step` steps of each window that follow its burn-in.

    An episode's first window has none, since its state is exact. Otherwise no first steps would be learned from.
    """
    first = starts_episode(windows)
    rows = torch.arange(len(first), device=first.device)[:, None]
    steps = torch.arange(settings.unroll + settings.n_step, device=first.device) + settings.burn_in * ~first[:, None]
    return {name: field[rows, steps] for name, field in windows.items()}


def td_errors(steps: Mapping[str, Tensor], q: Tensor, target_q: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """The errors of all but the last `n_step` steps, and whether each had an action. If not, its error is 0."""
    following = slice(1, 1 + settings.unroll)
    acted = steps["mask"][:, following]
    action = torch.where(acted, steps["action"][:, following], 0)
    taken = q[:, : settings.unroll].gather(-1, action[..., None]).squeeze(-1)
    values = unscale(double_q(q.detach(), target_q)) * ~steps["terminated"]
    return (rescale(n_step_returns(steps, values, settings)) - taken) * acted, acted


def n_step_returns(steps: Mapping[str, Tensor], values: Tensor, settings: Settings) -> Tensor:
    """Each round looks one step further ahead, but never past an episode's last step, which keeps its own value."""
    returns = values
    for _ in range(settings.n_step):
        count = returns.shape[1]
        further = steps["reward"][:, 1:count] + settings.gamma * returns[:, 1:]
        returns = torch.where(steps["mask"][:, 1:count], further, values[:, : count - 1])
    return returns


def priorities(errors: Tensor, acted: Tensor, settings: Settings) -> Tensor:
    """A mean alone would wash a large error out. A window with nothing to learn from gets 0, and is never drawn."""
    sizes, count = errors.detach().abs(), acted.sum(dim=1)
    mixed = torch.lerp(sizes.sum(dim=1) / count.clamp(min=1), sizes.amax(dim=1), settings.max_share)
    return mixed + MIN_PRIORITY * (count > 0)
