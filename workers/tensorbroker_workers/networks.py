"""The parts of a network that follow from the environment, whatever the algorithm."""

import abc
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from tensorbroker_workers.envs import Env
from tensorbroker_workers.own_torso import OwnTorso

NO_ACTION = -1  # This stands for the action that led to an episode's first observation.


class Policy(nn.Module, abc.ABC):
    """A network that can be evaluated."""

    state_size = 0
    """How many numbers the policy carries from one step to the next. They are zero when an episode starts."""

    @abc.abstractmethod
    def decide(self, step: Mapping[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """The best action in each of a batch of episodes, and their next states.

        A step holds `obs`, and the `action` and the `reward` that led to it.
        """


class MemorylessPolicy(Policy):
    """A policy that needs only the latest observation."""

    @abc.abstractmethod
    def greedy(self, obs: Tensor) -> Tensor:
        """The best action for each of a batch of observations."""

    def decide(self, step: Mapping[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        return self.greedy(step["obs"]), state


class Torso(nn.Module):
    """Turns a batch of observations into `width` features each. Only here do observations become floats.

    A vector passes two dense layers. An image passes the convolutions of the Nature DQN network, or of MinAtar's if it
    is small, and one dense layer. `layer_norm` steadies learning from bootstrapped targets.
    """

    scale: Tensor

    def __init__(self, env: Env, width: int, *, layer_norm: bool = False) -> None:
        super().__init__()
        self.width = width
        space = env.observations
        bound = np.maximum(np.abs(space.low.astype(np.float64)), np.abs(space.high.astype(np.float64)))
        known = (bound > 0) & (bound < 1e4)  # A huge bound means that there is none.
        scale = torch.tensor(1 / np.where(known, bound, 1), dtype=torch.float32)
        self.register_buffer("scale", scale, persistent=False)

        def dense(inputs: int) -> list[nn.Module]:
            return [nn.Linear(inputs, width), nn.LayerNorm(width) if layer_norm else nn.Identity(), nn.ReLU()]

        first = nn.Sequential(*(dense(space.shape[0]) if len(space.shape) == 1 else _convolutions(env)))
        self.layers = nn.Sequential(*first, *dense(first(torch.zeros(1, *space.shape)).shape[1]))

    def forward(self, obs: Tensor) -> Tensor:
        features: Tensor = self.layers(obs.float() * self.scale)
        return features


def make_torso(env: Env, width: int, *, layer_norm: bool) -> Torso | OwnTorso:
    """The user's torso, if the command names one. That has a `width` of its own, which the heads must follow."""
    return OwnTorso(env) if env.network else Torso(env, width, layer_norm=layer_norm)


def _convolutions(env: Env) -> list[nn.Module]:
    shape = env.observations.shape
    channels_last = shape[-1] <= shape[0]
    channels = shape[-1] if channels_last else shape[0]
    sizes = [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if env.preset == "atari" else [(16, min(3, sorted(shape)[1]), 1)]
    layers: list[nn.Module] = [_ChannelsFirst()] if channels_last else []
    for filters, kernel, stride in sizes:
        layers += [nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()]
        channels = filters
    return [*layers, nn.Flatten()]


class _ChannelsFirst(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.permute(0, 3, 1, 2)
