"""The learner: double Q-learning on prioritized n-step transitions."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.apex.table import open_table, priorities
from tensorbroker_workers.devices import move, move_fields
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.q_learning.learning import QLearner
from tensorbroker_workers.q_learning.values import double_q


def learn(run: LearnerRun, settings: Settings) -> None:
    learner = QLearner(run, QNetwork(run.env, settings), settings)
    replay = open_table(run.client, run.env, settings)

    with learner.samples(replay) as samples:
        for sample in samples:
            batch, weights = move_fields(sample.data, run.device), move(sample.weights, run.device)
            q = learner.trained(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
            returns = double_q_returns(learner.network, learner.target, batch)
            loss = (weights * huber_loss(q, returns, reduction="none")).mean()

            learner.update(loss, q.mean())
            replay.update_priorities(sample.ids, priorities((returns - q).numpy(force=True)))


@torch.no_grad()
def double_q_returns(
    network: Callable[[Tensor], Tensor], target: Callable[[Tensor], Tensor], batch: Mapping[str, Tensor]
) -> Tensor:
    return batch["reward"] + batch["discount"] * double_q(network(batch["next_obs"]), target(batch["next_obs"]))
