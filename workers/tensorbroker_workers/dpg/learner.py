"""The learner: the critic learns from prioritized n-step transitions, and the policy climbs the critic's slope."""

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
            # The gradient of this is the deterministic policy gradient, with the slope clipped as in the paper.
            gain = (slope.clamp(-1, 1) * chosen).sum(dim=1).mean()

            learner.update(loss, q.mean(), gain=gain)
            replay.update_priorities(sample.ids, priorities((returns - q).numpy(force=True)))
