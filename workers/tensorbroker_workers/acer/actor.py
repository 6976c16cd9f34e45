"""An actor: samples from a recent copy of the policy, and sends each batch of rollouts to the queue and the table."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from tensorbroker_workers.acer.network import policy_network
from tensorbroker_workers.acer.rollouts import WEIGHTS, Rollouts, open_queue, open_table
from tensorbroker_workers.acer.settings import Settings
from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.envs import Envs


def act(run: ActorRun, settings: Settings) -> None:
    queue, table = open_queue(run.client, settings), open_table(run.client, settings)
    weights = run.client.weights(WEIGHTS).subscribe()
    policy = policy_network(run.env, settings)

    weights.load_into(policy)
    for rollouts in play(run.make_envs(settings.num_envs), policy, settings, run.seed):
        table.insert(rollouts)  # The table comes first, since the learner may need it to make room in the queue.
        queue.put(rollouts, version=weights.version or 0)
        weights.load_into(policy)


def play(envs: Envs, policy: Callable[[Tensor], Tensor], settings: Settings, seed: int) -> Iterator[Rollouts]:
    """One rollout from each environment, again and again, each starting where the last one ended.

    Repeating an action reaches states that dithering does not. It needs no care beyond recording the true chances.
    """
    repeat = torch.linspace(0, settings.repeat, envs.num_envs)[:, None]
    obs, _ = envs.reset(seed=seed)
    previous = None
    ended = np.zeros(envs.num_envs, bool)
    while True:
        seen, history = [torch.tensor(obs)], []
        for _ in range(settings.rollout_steps):
            probs = policy(seen[-1])
            if previous is not None:
                probs = probs.lerp(previous, repeat)
            action = torch.multinomial(probs, 1).squeeze(1)
            previous = one_hot(action, probs.shape[1]).float()
            obs, reward, terminated, truncated, _ = envs.step(action.numpy())
            seen.append(torch.tensor(obs))
            history.append((action, probs, torch.tensor(reward), torch.tensor(terminated), torch.tensor(~ended)))
            ended = terminated | truncated

        actions, behaviour, rewards, terminations, played = (torch.stack(x, dim=1) for x in zip(*history, strict=True))
        yield Rollouts(
            obs=torch.stack(seen, dim=1),
            action=actions,
            reward=rewards.float(),
            behaviour=behaviour,
            terminated=terminations,
            played=played,
        )
