"""A Q-learner's networks and optimizer, and all of an update but its loss."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Generic, TypeVar

import torch
from torch import Tensor

import tensorbroker as tb
from tensorbroker_workers.devices import delivery_device, fused
from tensorbroker_workers.learner_run import LearnerRun
from tensorbroker_workers.networks import Policy
from tensorbroker_workers.q_learning.resources import WEIGHTS
from tensorbroker_workers.q_learning.settings import SharedSettings

N = TypeVar("N", bound=Policy)


class QLearner(Generic[N]):
    """Starts the run, and publishes the first weights. The learner's main thread owns it.

    A loss takes its gradients from one call of `trained`, which is `network` as the ranks share it.
    """

    def __init__(self, run: LearnerRun, network: N, settings: SharedSettings) -> None:
        self._run = run
        self._settings = settings
        # The copy is made before the move, since only a move lays an LSTM's weights out as cuDNN needs them.
        self.target = copy.deepcopy(network).to(run.device)
        self.network = network.to(run.device)
        self._optimizer = torch.optim.Adam(
            network.parameters(), lr=settings.learning_rate, eps=1.5e-4, fused=fused(run.device)
        )
        run.start(network, self._optimizer, target=self.target)
        self.trained = run.group.wrap(network)
        run.publish(WEIGHTS, network)

    @contextlib.contextmanager
    def samples(self, replay: tb.Replay) -> Iterator[Iterator[tb.Sample]]:
        """Prefetched batches, in step with the other ranks. Each must be followed by one `update`."""
        group, settings = self._run.group, self._settings
        device, timeout = delivery_device(group.device), group.batch_timeout
        with replay.batches(settings.batch_size, beta=settings.beta, device=device, timeout=timeout) as batches:
            yield group.lockstep(batches)

    def update(self, loss: Tensor, mean_q: Tensor, *, gain: Tensor | None = None) -> None:
        """Takes one step down the loss, and up a policy's gain. Then renews the target and the weights, if due."""
        run, settings = self._run, self._settings
        self._optimizer.zero_grad()
        torch.autograd.backward(loss if gain is None else loss - gain)
        torch.nn.utils.clip_grad_norm_(self.network.parameters(), settings.max_grad_norm)
        self._optimizer.step()
        run.step(loss=loss.item(), q=mean_q.item())

        if run.updates % settings.target_every == 0:
            self.target.load_state_dict(self.network.state_dict())
        if run.updates % settings.publish_every == 0:
            run.publish(WEIGHTS, self.network)
