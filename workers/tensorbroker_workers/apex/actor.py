"""An actor: plays with a recent copy of the network, and sends n-step transitions with their first priorities."""

import contextlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

import tensorbroker as tb
from tensorbroker_workers.actor_run import ActorRun
from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.apex.table import open_table, priorities


def act(run: ActorRun, settings: Settings) -> None:
    replay = open_table(run.client, run.env, settings)
    weights = run.client.weights("policy").subscribe()
    network = QNetwork(run.env, settings)
    envs = run.make_envs(settings.num_envs)
    nstep = tb.NStep(n=settings.n_step, gamma=settings.gamma, num_envs=envs.num_envs)
    epsilons = epsilon_ladder(settings)
    rng = np.random.default_rng(run.seed)
    rows = np.arange(envs.num_envs)

    with contextlib.suppress(tb.Timeout):  # A restarted broker has no weights until the learner gets experience.
        weights.load_into(network, wait=True, timeout=5)
    obs, _ = envs.reset(seed=run.seed)
    q = network(torch.as_tensor(obs)).numpy()
    while True:
        weights.load_into(network)
        steps = []
        for _ in range(settings.send_every):
            explore = rng.random(len(rows)) < epsilons
            action = np.where(explore, rng.integers(run.env.actions, size=len(rows)), q.argmax(axis=1))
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


def epsilon_ladder(settings: Settings) -> NDArray[Any]:
    """From `epsilon` down to nearly greedy. Each actor spans the whole ladder, so actors can come and go."""
    return settings.epsilon ** (1 + settings.epsilon_exponent * np.linspace(0, 1, settings.num_envs))
