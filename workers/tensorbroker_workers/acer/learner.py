"""The learner: one update on each fresh batch of rollouts, then several on replayed ones."""

import copy
from itertools import islice

import torch
from torch import Tensor, nn

from tensorbroker_workers.acer.estimators import entropy_gradient, log, policy_gradient, retrace, taken, trust_region
from tensorbroker_workers.acer.network import ActorCritic
from tensorbroker_workers.acer.rollouts import WEIGHTS, Rollouts, open_queue, open_table
from tensorbroker_workers.acer.settings import Settings
from tensorbroker_workers.learning import LearnerRun


def learn(run: LearnerRun, settings: Settings) -> None:
    learner = Learner(ActorCritic(run.env, settings).to(run.device), settings)
    run.start(learner.network, learner.optimizer, average=learner.average)

    weights = run.client.weights(WEIGHTS)
    weights.publish(learner.network.policy)
    fresh = open_queue(run.client, settings).batches(1, prefetch=1, collate="list", device=run.device)
    replayed = open_table(run.client, settings).batches(settings.batch_size, device=run.device)

    for [rollouts] in fresh:
        run.step(**learner.update(rollouts))
        for sample in islice(replayed, settings.replay_ratio):
            run.step(**learner.update(sample.data))
        weights.publish(learner.network.policy)


class Learner:
    """Fresh and replayed rollouts get the same update: even fresh ones were played a few versions ago."""

    def __init__(self, network: ActorCritic, settings: Settings) -> None:
        self.network = network
        self.average = copy.deepcopy(network.policy).requires_grad_(False)
        groups = [
            {"params": network.policy.parameters(), "lr": settings.policy_learning_rate},
            {"params": network.critic.parameters(), "lr": settings.critic_learning_rate},
        ]
        self.optimizer = torch.optim.Adam(groups, fused=True)
        self._settings = settings

    def update(self, rollouts: Rollouts) -> dict[str, float]:
        """Takes one step of the optimizer, moves the average policy after it, and returns the metrics."""
        loss, metrics = self.loss(rollouts)
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        for group in self.optimizer.param_groups:
            nn.utils.clip_grad_norm_(group["params"], self._settings.max_grad_norm, foreach=True)
        self.optimizer.step()
        for average, current in zip(self.average.parameters(), self.network.policy.parameters(), strict=True):
            average.lerp_(current.detach(), 1 - self._settings.average_decay)
        return metrics

    def loss(self, rollouts: Rollouts) -> tuple[Tensor, dict[str, float]]:
        """A number whose gradient is ACER's, averaged over the steps that were played, and the metrics."""
        settings, obs = self._settings, rollouts["obs"]
        probs, q = _over_steps(self.network.policy, obs), _over_steps(self.network.critic, obs)
        targets = retrace(rollouts, probs.detach(), q.detach(), settings.gamma, settings.trace_decay)
        probs, q = probs[:, :-1], q[:, :-1]  # the last observation is only there to bootstrap from

        with torch.no_grad():
            average = _over_steps(self.average, obs[:, :-1])
            gradient = policy_gradient(rollouts, probs, q, targets, settings.truncation)
            gradient += settings.entropy_bonus * entropy_gradient(probs)
            gradient = trust_region(gradient, probs, average, settings.delta)

        def mean(per_step: Tensor) -> Tensor:
            return (per_step * rollouts["played"]).sum() / rollouts["played"].sum().clamp(min=1)

        q_taken = taken(q, rollouts["action"])
        critic_loss = mean((targets - q_taken).square() / 2)
        policy_loss = -mean((gradient * probs).sum(dim=-1))
        with torch.no_grad():
            metrics = {
                "loss": critic_loss.item(),
                "q": mean(q_taken).item(),
                "entropy": mean(-(probs * log(probs)).sum(dim=-1)).item(),
                "kl": mean((average * (log(average) - log(probs))).sum(dim=-1)).item(),
            }
        return critic_loss + policy_loss, metrics


def _over_steps(network: nn.Module, obs: Tensor) -> Tensor:
    outputs: Tensor = network(obs.flatten(0, 1))
    return outputs.reshape(*obs.shape[:2], -1)
