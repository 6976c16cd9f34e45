"""DQN on a task of flipping signs until they match a goal, with hindsight goals and then without."""

import copy

import numpy as np
import torch
from torch import nn

import tensorbroker as tb

BITS, HORIZON, GAMMA, ROUNDS = 12, 12, 0.9, 80


def values(q, obs, goal):
    return q(torch.from_numpy(np.concatenate([obs, goal], axis=-1)))


@torch.no_grad()
def play(q, rng, epsilon):
    """One episode's transitions, and whether it reached its goal."""
    (obs, goal), steps, reached = rng.choice(np.float32([-1, 1]), (2, BITS)), [], False
    while len(steps) < HORIZON and not reached:
        action = int(rng.integers(BITS) if rng.random() < epsilon else values(q, obs, goal).argmax())
        next_obs = obs.copy()
        next_obs[action] *= -1
        steps.append({"obs": obs, "action": action, "next_obs": next_obs, "goal": goal})
        obs, reached = next_obs, (next_obs == goal).all()
    return {name: np.stack([step[name] for step in steps]) for name in steps[0]}, reached


def relabel(sample, share, rng):
    """Transitions, of which about `share` have for their goal a state from later in their episode."""
    windows, count = sample.data, len(sample.ids)
    batch = {name: rows[:, 0] for name, rows in windows.items()}
    future = rng.integers(sample.mask.sum(axis=1))  # 0 is the transition's own next_obs.
    achieved = windows["next_obs"][np.arange(count), future]
    batch["goal"] = np.where(rng.random((count, 1)) < share, achieved, batch["goal"])
    reached = (batch["next_obs"] == batch["goal"]).all(axis=1)
    return batch | {"reward": np.float32(reached) - 1, "discount": GAMMA * np.float32(~reached)}


def train(q, target, optimizer, batch):
    with torch.no_grad():
        best = values(target, batch["next_obs"], batch["goal"]).amax(dim=1).clamp(max=0).numpy()
    wanted = torch.from_numpy(batch["reward"] + batch["discount"] * best)
    chosen = values(q, batch["obs"], batch["goal"])[np.arange(len(wanted)), batch["action"]]
    optimizer.zero_grad()
    (chosen - wanted).square().mean().backward()
    optimizer.step()


def learn(client, name, share):
    """The share of new goals that the trained network reaches."""
    torch.manual_seed(0)
    q, rng = nn.Sequential(nn.Linear(2 * BITS, 256), nn.ReLU(), nn.Linear(256, BITS)), np.random.default_rng(0)
    target, optimizer = copy.deepcopy(q), torch.optim.Adam(q.parameters(), lr=3e-3)
    steps = client.replay(name, capacity=100_000, length=HORIZON, pad=True, seed=0)
    with steps.stream() as stream:
        for _ in range(ROUNDS):
            for _ in range(8):
                episode, _ = play(q, rng, epsilon=0.2)
                stream.extend(episode, last=True)
            for _ in range(10):
                train(q, target, optimizer, relabel(steps.sample(128), share, rng))
            target.load_state_dict(q.state_dict())
    return np.mean([play(q, rng, epsilon=0)[1] for _ in range(200)])


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tb.serve() as broker, tb.connect(broker.address) as client:
        hindsight, plain = learn(client, "hindsight", share=0.8), learn(client, "plain", share=0)
    print(f"the network reaches {hindsight:.0%} of its goals with hindsight, and {plain:.0%} without")
    assert hindsight > 0.8 and plain < 0.2
