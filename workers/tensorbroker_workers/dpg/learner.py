"""The learner: the critic learns from prioritized n-step transitions, and the policy climbs the critic's slope."""

from torch import Tensor
from torch.nn.functional import huber_loss

from tensorbroker_workers.apex.table import open_table, priorities
from tensorbroker_workers.devices import move, move_fields
from tensorbroker_workers.dpg.network import PolicyAndCritic
from tensorbroker_workers.dpg.settings import Settings
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.q_learning.learning import QLearner


def learn(run: LearnerRun, settings: Settings) -> None:
    learner = QLearner(run, PolicyAndCritic(run.env, settings), settings)
    replay = open_table(run.client, run.env, settings)

    with learner.samples(replay) as samples:
        for sample in samples:
            batch, weights = move_fields(sample.data, run.device), move(sample.weights, run.device)
            q, chosen, slope = learner.trained(batch["obs"], batch["action"])
            returns = learner.target.returns(batch)
            loss = (weights * huber_loss(q, returns, reduction="none")).mean()

            learner.update(loss, q.mean(), gain=policy_gain(chosen, slope))
            replay.update_priorities(sample.ids, priorities((returns - q).numpy(force=True)))


def policy_gain(action: Tensor, slope: Tensor) -> Tensor:
    """The gradient of this is the deterministic policy gradient, with the slope clipped as in the paper.

    A push fades as the action nears the bound ahead of it, and turns back beyond that. A tanh would keep the bounds
    too, but an untrained critic drives it so far into saturation that the policy never learns again.
    """
    slope = slope.clamp(-1, 1)
    push = slope * (1 - slope.sign() * action.detach())
    return (push * action).sum(dim=1).mean()
