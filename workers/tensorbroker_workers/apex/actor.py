"""An actor: plays with a recent copy of the network, and sends n-step transitions with their first priorities."""

import numpy as np
import torch

import tensorbroker as tb
from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.apex.table import open_table, priorities
from tensorbroker_workers.q_learning.acting import Explorer, follow


def act(run: ActorRun, settings: Settings) -> None:
    replay = open_table(run.client, run.env, settings)
    network = QNetwork(run.env, settings)
    envs = run.make_envs(settings.num_envs)
    nstep = tb.NStep(n=settings.n_step, gamma=settings.gamma, num_envs=envs.num_envs)
    explorer = Explorer(settings, run.seed)
    rows = np.arange(envs.num_envs)

    weights = follow(run.client, network)
    obs, _ = envs.reset(seed=run.seed)
    q = network(torch.as_tensor(obs)).numpy()
    while True:
        weights.load_into(network)
        steps = []
        for _ in range(settings.send_every):
            action = explorer.choose(q)
            next_obs, reward, terminated, truncated, _ = envs.step(action)
            if settings.clip_rewards:
                reward = reward.clip(-1, 1)
            next_q = network(torch.as_tensor(next_obs)).numpy()
            # The values that choose the actions also give the priorities, so those cost no pass of their own.
            values = {"extras": {"q": q[rows, action]}, "next_extras": {"next_q": next_q.max(axis=1)}}
            steps.append(nstep.add(obs, action, reward, next_obs, terminated, truncated, **values))
            obs, q = next_obs, next_q

        batch = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
        td_errors = batch["reward"] + batch["discount"] * batch.pop("next_q") - batch.pop("q")
        # Only one insert is in flight: an actor far ahead of the rate limiter would play with stale weights.
        replay.flush()
        replay.insert(batch, priorities=priorities(td_errors))
