"""Networks for `--network tests.workers.torsos:NAME`, good and bad."""

import threading

import torch
from torch import nn


class Awkward(nn.Module):
    """Has a lazy layer, running statistics, dropout, and frozen and unused parts. It changes its input in place."""

    def __init__(self, space):
        super().__init__()
        self.norm = nn.LazyBatchNorm1d()
        self.layers = nn.Sequential(nn.Flatten(), nn.LazyLinear(24), self.norm, nn.ReLU(), nn.Dropout(0.02))
        self.pretrained = nn.BatchNorm1d(24).requires_grad_(False).eval()
        self.unused = nn.Linear(1, 1)

    def forward(self, obs):
        obs *= 2
        return self.pretrained(self.layers(obs))


class Spy(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.space = space

    def forward(self, obs):
        self.seen = obs
        while not isinstance(obs, torch.Tensor):
            obs = next(iter(obs.values() if isinstance(obs, dict) else obs))
        return obs.reshape(len(obs), -1)


class _Applying(nn.Module):
    def __init__(self, function, **more):
        super().__init__()
        self.function = function
        for name, value in more.items():
            setattr(self, name, value)

    def forward(self, obs):
        return self.function(obs)


INSTANCE = nn.Linear(4, 4)


def needs_nothing():
    return nn.LazyLinear(5)


def gives_a_list(space):
    return [nn.ReLU()]


def raises(space):
    return {}["oops"]


def wrong_input(space):
    return nn.Linear(99, 1)


def three_axes(space):
    return _Applying(lambda obs: obs[..., None])


def squeezes(space):
    return _Applying(torch.squeeze)


def pair(space):
    return nn.LSTM(4, 4)


def idle_lazy(space):
    return _Applying(torch.relu, spare=nn.LazyLinear(1))


def bfloat(space):
    return _Applying(torch.relu, spare=nn.Linear(1, 1).bfloat16())


def locked(space):
    return _Applying(torch.relu, lock=threading.Lock())


def with_options(hidden=3, **_):
    return nn.LazyLinear(hidden)


def by_keyword(hidden=3, *, observation_space=None):
    return nn.Linear(observation_space.shape[0], hidden)


_SHARED = nn.LazyLinear(3)


def shared():
    return _SHARED


class Overwriting(nn.LazyLinear):
    cls_to_become = None

    def __init__(self):
        super().__init__(3)

    def forward(self, obs):
        return super().forward(obs).sigmoid().mul_(2)
