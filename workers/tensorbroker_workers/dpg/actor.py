"""An actor: plays a recent copy of the policy with noise, and sends n-step transitions with their first priorities."""

import numpy as np
import torch

import tensorbroker as tb
from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.apex.table import open_table, priorities
from tensorbroker_workers.dpg.network import PolicyAndCritic
from tensorbroker_workers.dpg.settings import Settings
from tensorbroker_workers.q_learning.acting import follow


def act(run: ActorRun, settings: Settings) -> None:
    replay = open_table(run.client, run.env, settings)
    network = PolicyAndCritic(run.env, settings)
    envs = run.make_envs(settings.num_envs)
    nstep = tb.NStep(n=settings.n_step, gamma=settings.gamma, num_envs=envs.num_envs)
    rng = np.random.default_rng(run.seed)

    weights = follow(run.client, network)
    obs, _ = envs.reset(seed=run.seed)
    while True:
        weights.load_into(network)
        steps = []
        for _ in range(settings.send_every):
            best = network.greedy(torch.as_tensor(obs)).numpy()
            action = (best + settings.noise * rng.standard_normal(best.shape, np.float32)).clip(-1, 1)
            next_obs, reward, terminated, truncated, _ = envs.step(action)
            steps.append(nstep.add(obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs

        batch = {name: torch.as_tensor(np.concatenate([step[name] for step in steps])) for name in steps[0]}
        if not len(batch["obs"]):  # No transition is complete yet, and a user's torso may not take an empty batch.
            continue
        td_errors = network.returns(batch) - network.critic(batch["obs"], batch["action"])
        # Only one insert is in flight: an actor far ahead of the rate limiter would play with stale weights.
        replay.flush()
        replay.insert(batch, priorities=priorities(td_errors.numpy()))
