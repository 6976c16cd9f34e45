"""The learner: double Q-learning on prioritized windows, each replayed from the state that its actor stored."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tensorbroker_workers.devices import move, move_fields
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.q_learning.learning import QLearner
from tensorbroker_workers.r2d2.network import RecurrentQNetwork
from tensorbroker_workers.r2d2.settings import Settings
from tensorbroker_workers.r2d2.table import open_table
from tensorbroker_workers.r2d2.targets import after_burn_in, priorities, starts_episode, td_errors, unscale


def learn(run: LearnerRun, settings: Settings) -> None:
    learner = QLearner(run, RecurrentQNetwork(run.env, settings), settings)
    replay = open_table(run.client, run.env, settings)

    with learner.samples(replay) as samples:
        for sample in samples:
            windows = move_fields({**sample.data, "mask": sample.mask}, run.device)
            stored, weights = windows.pop("state")[:, 0].float(), move(sample.weights, run.device)
            steps = after_burn_in(windows, settings)
            q, _ = learner.trained(steps, burn_in(learner.network, windows, stored, settings))
            with torch.no_grad():
                target_q, _ = learner.target(steps, burn_in(learner.target, windows, stored, settings))
            errors, acted = td_errors(steps, q, target_q, settings)
            loss = (weights[:, None] * errors.square() / 2).mean()

            best = unscale(q.detach()[:, : settings.unroll].amax(dim=-1))
            learner.update(loss, (best * acted).sum() / acted.sum().clamp(min=1))
            replay.update_priorities(sample.ids, priorities(errors, acted, settings))


@torch.no_grad()
def burn_in(network: nn.Module, windows: Mapping[str, Tensor], stored: Tensor, settings: Settings) -> Tensor:
    """The state in which the network meets the steps of `after_burn_in`. The stored one came from older weights."""
    if settings.burn_in == 0:
        return stored
    _, state = network({name: field[:, : settings.burn_in] for name, field in windows.items()}, stored)
    return torch.where(starts_episode(windows)[:, None], stored, state)
