"""What the tests of the TorchRL adapter share. Importing this takes seconds, so only a running test does."""

import os

import pytest

pytest.importorskip("torchrl")

import tensordict
import torch
from tensordict import TensorDict
from torchrl import collectors, data, envs, modules, objectives, trainers
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from tensorbroker.torchrl import ReplayBuffer

__all__ = ["ReplayBuffer", "collectors", "data", "envs", "modules", "objectives", "tensordict", "trainers"]


def steps(times, env=0, done=(), **more):
    """Steps whose observation says which environment they are of, and when. `done` lists the times of last steps."""
    times = torch.as_tensor(list(times))
    observation = torch.stack([torch.full_like(times, env), times], -1).float()
    following = {
        "observation": observation + torch.tensor([0, 1]),
        "reward": torch.ones(len(times), 1),
        "done": torch.isin(times, torch.tensor(done, dtype=torch.long))[:, None],
    }
    return TensorDict({"observation": observation, "next": following, **more}, [len(times)])


def starts(buffer):
    """The environment and the time at which each window of a small table begins. All must be consecutive steps."""
    observation = buffer.sample(2000)["observation"]
    assert (observation.diff(dim=1) == torch.tensor([0, 1])).all(), "a window is of steps that do not follow each other"
    return sorted({(int(env), int(time)) for env, time in observation[:, 0].tolist()})


class Clock(EnvBase):
    """Its observation is a random name of the episode, and the time in it. An episode has 13 steps."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(2))
        self.action_spec, self.reward_spec = Categorical(2), Unbounded(1)

    def _reset(self, step):
        name = int.from_bytes(os.urandom(3)) >> 1
        return TensorDict(observation=torch.tensor([name, 0.0]))

    def _step(self, step):
        observation = step["observation"] + torch.tensor([0, 1])
        return TensorDict(observation=observation, reward=torch.ones(1), done=observation[1:] == 13)

    def _set_seed(self, seed):
        pass


def two_clocks():
    return envs.SerialEnv(2, Clock)


def dqn():
    """A policy for `Clock`, and its loss."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(2, 2))
    policy = modules.QValueActor(network, spec=Categorical(2), action_space="categorical")
    loss = objectives.DQNLoss(policy, action_space="categorical")
    return policy, loss, objectives.SoftUpdate(loss, eps=0.999)


def sac():
    """A policy for Pendulum, and its loss."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(3, 2), tensordict.nn.NormalParamExtractor())
    policy = modules.ProbabilisticActor(
        tensordict.nn.TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=data.Bounded(-1, 1, (1,)),
        distribution_class=modules.TanhNormal,
    )
    critic = modules.ValueOperator(modules.MLP(4, 1, num_cells=[16]), in_keys=["observation", "action"])
    loss = objectives.SACLoss(policy, critic)
    return policy, loss, objectives.SoftUpdate(loss, eps=0.999)
