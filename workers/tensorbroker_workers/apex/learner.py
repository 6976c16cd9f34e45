"""The learner: double Q-learning on prioritized n-step transitions."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.apex.table import open_table, priorities
from tensorbroker_workers.devices import delivery_device, fused, move, move_fields
from tensorbroker_workers.learner_run import LearnerRun


def learn(run: LearnerRun, settings: Settings) -> None:
    network = QNetwork(run.env, settings).to(run.device)
    target = copy.deepcopy(network)
    optimizer = torch.optim.Adam(network.parameters(), lr=settings.learning_rate, eps=1.5e-4, fused=fused(run.device))
    run.start(network, optimizer, target=target)
    trained = run.group.wrap(network)

    replay = open_table(run.client, run.env, settings)
    run.publish("policy", network)

    device, timeout = delivery_device(run.device), run.group.batch_timeout
    with replay.batches(settings.batch_size, beta=settings.beta, device=device, timeout=timeout) as batches:
        for sample in run.group.lockstep(batches):
            batch, weights = move_fields(sample.data, run.device), move(sample.weights, run.device)
            q = trained(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1)
            returns = double_q_returns(network, target, batch)
            loss = (weights * huber_loss(q, returns, reduction="none")).mean()

            optimizer.zero_grad()
            torch.autograd.backward(loss)
            torch.nn.utils.clip_grad_norm_(network.parameters(), settings.max_grad_norm)
            optimizer.step()
            run.step(loss=loss.item(), q=q.mean().item())

            replay.update_priorities(sample.ids, priorities((returns - q).numpy(force=True)))
            if run.updates % settings.target_every == 0:
                target.load_state_dict(network.state_dict())
            if run.updates % settings.publish_every == 0:
                run.publish("policy", network)


@torch.no_grad()
def double_q_returns(
    network: Callable[[Tensor], Tensor], target: Callable[[Tensor], Tensor], batch: Mapping[str, Tensor]
) -> Tensor:
    """The network picks the next action and the target network values it, so that their errors don't add up."""
    best = network(batch["next_obs"]).argmax(dim=1, keepdim=True)
    return batch["reward"] + batch["discount"] * target(batch["next_obs"]).gather(1, best).squeeze(1)
