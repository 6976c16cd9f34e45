"""The learner: one update on each fresh batch of rollouts, then several on replayed ones."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

import torch
from torch import Tensor, nn

import tensorbroker as tb
from tensorbroker_workers.acer.estimators import entropy_gradient, log, policy_gradient, retrace, taken, trust_region
from tensorbroker_workers.acer.network import ActorCritic
from tensorbroker_workers.acer.rollouts import WEIGHTS, Rollouts, open_queue, open_table
from tensorbroker_workers.acer.settings import Settings
from tensorbroker_workers.ddp import LearnerGroup
from tensorbroker_workers.devices import delivery_device, fused, move_fields
from tensorbroker_workers.learner_run import LearnerRun


def learn(run: LearnerRun, settings: Settings) -> None:
    group = run.group
    learner = Learner(ActorCritic(run.env, settings).to(run.device), settings, group)
    run.start(learner.network, learner.optimizer, average=learner.average)

    run.publish(WEIGHTS, learner.network.policy)
    queue, table = open_queue(run.client, settings), open_table(run.client, settings)
    with (
        _fresh(queue, group) as fresh,
        table.batches(settings.batch_size, device=delivery_device(run.device), timeout=group.batch_timeout) as samples,
    ):
        replayed = group.lockstep(samples)
        for [rollouts] in group.lockstep(fresh):
            run.step(**learner.update(move_fields(rollouts, run.device)))
            for sample in islice(replayed, settings.replay_ratio):
                run.step(**learner.update(move_fields(sample.data, run.device)))
            run.publish(WEIGHTS, learner.network.policy)


def _fresh(queue: tb.Queue, group: LearnerGroup) -> AbstractContextManager[Iterator[list[dict[str, Tensor]]]]:
    device = delivery_device(group.device)
    if group.size == 1:
        return queue.batches(1, prefetch=1, collate="list", device=device)
    # Items are acknowledged at once. Ranks that held theirs could fill the queue while they wait for a rank with none.
    return nullcontext(iter(lambda: [queue.pop(device=device, timeout=group.batch_timeout)], None))


class Learner:
    """Fresh and replayed rollouts get the same update: even fresh ones were played a few versions ago."""

    def __init__(self, network: ActorCritic, settings: Settings, group: LearnerGroup) -> None:
        self.network = network
        self.average = copy.deepcopy(network.policy).requires_grad_(False)
        param_groups = [
            {"params": network.policy.parameters(), "lr": settings.policy_learning_rate},
            {"params": network.critic.parameters(), "lr": settings.critic_learning_rate},
        ]
        self.optimizer = torch.optim.Adam(param_groups, fused=fused(group.device))
        self._settings = settings
        self._group = group
        self._trained = group.wrap(network)

    def update(self, rollouts: Rollouts) -> dict[str, float]:
        """Takes one step, averaged over the steps that were played, and returns its metrics."""
        settings, obs = self._settings, rollouts["obs"]
        shares = rollouts["played"] / rollouts["played"].sum().clamp(min=1)

        def mean(per_step: Tensor) -> Tensor:
            return (shares * per_step).sum()

        probs, q = (each.unflatten(0, obs.shape[:2]) for each in self._trained(obs.flatten(0, 1)))
        targets = retrace(rollouts, probs.detach(), q.detach(), settings.gamma, settings.trace_decay)
        probs, q = probs[:, :-1], q[:, :-1]  # The last observation is only there to bootstrap from.

        with torch.no_grad():
            average = self.average(obs[:, :-1].flatten(0, 1)).view_as(probs)
            gradient = policy_gradient(rollouts, probs, q, targets, settings.truncation)
            gradient += settings.entropy_bonus * entropy_gradient(probs)
            gradient = trust_region(gradient, probs, average, settings.delta)

        errors = targets - taken(q, rollouts["action"])
        critic_loss = mean(errors.square() / 2)
        self._descend(critic_loss - mean((gradient * probs).sum(dim=-1)))

        with torch.no_grad():
            self.network.critic.level += settings.level_rate * self._group.mean(mean(errors))
            for slow, current in zip(self.average.parameters(), self.network.policy.parameters(), strict=True):
                slow.lerp_(current, 1 - settings.average_decay)
            for copied, buffer in zip(self.average.buffers(), self.network.policy.buffers(), strict=True):
                copied.copy_(buffer)  # A user's torso may keep running statistics.
            return {
                "loss": critic_loss.item(),
                "q": mean(targets - errors).item(),
                "entropy": mean(-(probs * log(probs)).sum(dim=-1)).item(),
                "kl": mean((average * (log(average) - log(probs))).sum(dim=-1)).item(),
            }

    def _descend(self, loss: Tensor) -> None:
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        for param_group in self.optimizer.param_groups:
            nn.utils.clip_grad_norm_(param_group["params"], self._settings.max_grad_norm)
        self.optimizer.step()
