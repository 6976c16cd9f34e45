"""DQN on CartPole, with two actor processes and a learner. Usage: python examples/dqn.py [UPDATES]"""

import contextlib
import copy
import itertools
import multiprocessing
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import tensorbroker as tb


def network():
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))


def act(address, seed):
    torch.set_num_threads(1)
    env, q, rng = gym.make("CartPole-v1"), network(), np.random.default_rng(seed)
    nstep = tb.NStep(n=3, gamma=0.99)
    with tb.connect(address) as client, contextlib.suppress(tb.Finished):
        replay, subscriber = client.replay("experience"), client.weights("q").subscribe()
        subscriber.load_into(q, wait=True)
        obs, _ = env.reset(seed=seed)
        for step in itertools.count():
            subscriber.load_into(q)
            explore = rng.random() < max(0.05, 1 - step / 2000)
            action = int(rng.integers(2) if explore else q(torch.from_numpy(obs)).argmax())
            next_obs, reward, terminated, truncated, _ = env.step(action)
            replay.insert(nstep.add(obs, action, reward, next_obs, terminated, truncated))
            obs = env.reset()[0] if terminated or truncated else next_obs


def learn(client, updates):
    q = network()
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=1e-3)
    replay = client.replay("experience", capacity=50_000, alpha=0.6, min_size=500, samples_per_insert=16)
    weights = client.weights("q")
    weights.publish(q)
    with replay.batches(64, device="cpu") as batches:
        for update, sample in zip(range(1, updates + 1), batches, strict=False):
            batch = sample.data
            with torch.no_grad():
                goal = batch["reward"] + batch["discount"] * target(batch["next_obs"]).amax(dim=1)
            errors = q(batch["obs"]).gather(1, batch["action"][:, None]).squeeze(1) - goal
            optimizer.zero_grad()
            (sample.weights * errors.square()).mean().backward()
            optimizer.step()
            replay.update_priorities(sample.ids, errors.abs() + 1e-3)
            if update % 10 == 0:
                weights.publish(q)
            if update % 100 == 0:
                target.load_state_dict(q.state_dict())
    client.finish()  # the actors' next insert raises tb.Finished
    return q


def play(q):
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=100)
    steps, terminated, truncated = 0, False, False
    while not (terminated or truncated):
        obs, _, terminated, truncated, _ = env.step(int(q(torch.from_numpy(obs)).argmax()))
        steps += 1
    return steps


if __name__ == "__main__":
    updates = int(sys.argv[1]) if len(sys.argv) > 1 else 3000
    torch.set_num_threads(1)
    with tb.serve() as broker:
        actors = [multiprocessing.Process(target=act, args=(broker.address, seed), daemon=True) for seed in range(2)]
        for actor in actors:
            actor.start()
        with tb.connect(broker.address) as client:
            q = learn(client, updates)
        for actor in actors:
            actor.join()
            assert actor.exitcode == 0
    print(f"after {updates} updates, the pole stays up for {play(q)} steps")
