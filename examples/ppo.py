"""PPO on CartPole, with two actor processes that each make one rollout for each version of the policy."""

import contextlib
import itertools
import multiprocessing

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

import tensorbroker as tb

ACTORS, STEPS, BATCHES, EPOCHS, MINIBATCH = 2, 256, 24, 8, 128
GAMMA, LAMBDA, CLIP = 0.98, 0.9, 0.2


def network(outputs):
    return nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, outputs))


@torch.no_grad()
def act(address, seed):
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    env, policy = gym.make("CartPole-v1"), network(2)
    obs, _ = env.reset(seed=seed)
    with tb.connect(address) as client, contextlib.suppress(tb.Finished):
        rollouts, subscriber = client.queue("rollouts"), client.weights("policy").subscribe()
        while True:
            version, steps = subscriber.load_into(policy, wait=True), []
            for _ in range(STEPS):
                choices = Categorical(logits=policy(torch.from_numpy(obs)), validate_args=False)
                action = choices.sample()
                next_obs, reward, terminated, truncated, _ = env.step(int(action))
                last = terminated or truncated
                steps.append((obs, action, choices.log_prob(action), np.float32(reward), next_obs, terminated, last))
                obs = env.reset()[0] if last else next_obs
            columns = [np.stack(column) for column in zip(*steps, strict=True)]
            rollouts.put({"actor": seed, "steps": columns}, version=version)


@torch.no_grad()
def estimate(critic, obs, reward, next_obs, terminated, last):
    """Generalized advantages and the critic's targets, of shape (ACTORS, STEPS)."""
    value = critic(obs)[..., 0]
    advantage = reward + GAMMA * ~terminated * critic(next_obs)[..., 0] - value
    for t in reversed(range(STEPS - 1)):
        advantage[:, t] += GAMMA * LAMBDA * ~last[:, t] * advantage[:, t + 1]
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8), advantage + value


def train(policy, critic, optimizer, steps):
    obs, action, old_log_prob, reward, next_obs, terminated, last = steps
    reward = (1 - GAMMA) * reward  # Values are then at most 1, which the critic learns quickly.
    advantage, target = estimate(critic, obs, reward, next_obs, terminated, last)
    columns = [column.flatten(0, 1) for column in (obs, action, old_log_prob, advantage, target)]
    for _ in range(EPOCHS):
        for rows in torch.randperm(ACTORS * STEPS).split(MINIBATCH):
            obs, action, old_log_prob, advantage, target = (column[rows] for column in columns)
            choices = Categorical(logits=policy(obs))
            ratio = (choices.log_prob(action) - old_log_prob).exp()
            gain = torch.min(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage) + 0.01 * choices.entropy()
            optimizer.zero_grad()
            (0.5 * (critic(obs)[:, 0] - target).square() - gain).mean().backward()
            optimizer.step()


def learn(client):
    policy, critic = network(2), network(1)
    optimizer = torch.optim.Adam([*policy.parameters(), *critic.parameters()], lr=1e-3)
    rollouts = client.queue("rollouts", capacity=2 * ACTORS, weights="policy", max_lag=0)
    weights = client.weights("policy")
    weights.publish(policy)
    with rollouts.batches(ACTORS, prefetch=0, device="cpu") as batches:
        for batch in itertools.islice(batches, BATCHES):
            order = batch["actor"].argsort()  # With this, a run does not depend on which actor was quicker.
            train(policy, critic, optimizer, [column[order] for column in batch["steps"]])
            weights.publish(policy)
    client.finish()  # The actors' next call raises tb.Finished.
    return policy


def play(policy, seed):
    env = gym.make("CartPole-v1")
    obs, _ = env.reset(seed=seed)
    steps, terminated, truncated = 0, False, False
    while not (terminated or truncated):
        obs, _, terminated, truncated, _ = env.step(int(policy(torch.from_numpy(obs)).argmax()))
        steps += 1
    return steps


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tb.serve() as broker:
        actors = [multiprocessing.Process(target=act, args=(broker.address, i), daemon=True) for i in range(ACTORS)]
        for actor in actors:
            actor.start()
        with tb.connect(broker.address) as client:
            policy = learn(client)
        for actor in actors:
            actor.join()
            assert actor.exitcode == 0
    steps = np.mean([play(policy, seed) for seed in range(100, 105)])
    print(f"after {BATCHES * ACTORS * STEPS:,} steps of training, the pole stays up for {steps:.0f} steps on average")
    assert steps > 150
