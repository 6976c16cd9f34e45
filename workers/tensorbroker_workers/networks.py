"""The parts of a network that follow from the environment, whatever the algorithm."""

import abc

import numpy as np
import torch
from torch import Tensor, nn

from tensorbroker_workers.envs import Env


class Policy(nn.Module, abc.ABC):
    """A network that can be evaluated."""

    @abc.abstractmethod
    def greedy(self, obs: Tensor) -> Tensor:
        """The best action for each of a batch of observations."""


class Torso(nn.Module):
    """Turns a batch of observations, in the environment's own dtype, into `width` features each.

    `layer_norm` steadies learning from bootstrapped targets, whatever the scale of the observations.
    """

    scale: Tensor

    def __init__(self, env: Env, width: int, *, layer_norm: bool = False) -> None:
        super().__init__()
        space = env.observations
        bound = np.maximum(np.abs(space.low.astype(np.float64)), np.abs(space.high.astype(np.float64)))
        known = (bound > 0) & (bound < 1e4)  # a huge bound stands for none
        scale = torch.tensor(1 / np.where(known, bound, 1), dtype=torch.float32)
        self.register_buffer("scale", scale, persistent=False)

        def dense(inputs: int) -> list[nn.Module]:
            return [nn.Linear(inputs, width), nn.LayerNorm(width) if layer_norm else nn.Identity(), nn.ReLU()]

        self.layers = nn.Sequential(*dense(space.shape[0]), *dense(width))

    def forward(self, obs: Tensor) -> Tensor:
        features: Tensor = self.layers(obs.float() * self.scale)
        return features
