"""The recurrent dueling Q-network."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tensorbroker_workers.envs import Env
from tensorbroker_workers.networks import Policy, make_torso
from tensorbroker_workers.q_learning.values import dueling
from tensorbroker_workers.r2d2.settings import Settings
from tensorbroker_workers.r2d2.targets import rescale


class RecurrentQNetwork(Policy):
    """An LSTM reads each observation's features, with the action and the reward that led to it.

    The Q-values are rescaled ones. A state has one row for each episode: the LSTM's output, and then its cell.
    """

    def __init__(self, env: Env, settings: Settings) -> None:
        super().__init__()
        self.state_size = 2 * settings.width
        self.torso = make_torso(env, settings.width, layer_norm=settings.layer_norm)
        self.lstm = nn.LSTM(self.torso.width + env.actions + 1, settings.width, batch_first=True)
        self.value = nn.Linear(settings.width, 1)
        self.advantage = nn.Linear(settings.width, env.actions)

    def forward(self, steps: Mapping[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """The Q-values at each of the steps, whose fields start [episode, step], and the state after the last."""
        obs, action, reward = steps["obs"], steps["action"][..., None], steps["reward"][..., None]
        features = self.torso(obs.flatten(0, 1)).unflatten(0, obs.shape[:2])
        one_hot = action == torch.arange(self.advantage.out_features, device=action.device)  # `NO_ACTION` is all zeros.
        inputs = torch.cat([features, one_hot.float(), rescale(reward.float())], dim=-1)
        outputs, (output, cell) = self.lstm(inputs, [half.contiguous() for half in state[None].chunk(2, dim=-1)])
        return dueling(self.value(outputs), self.advantage(outputs)), torch.cat([output[0], cell[0]], dim=-1)

    def advance(self, step: Mapping[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        """The same, for a single step of each episode."""
        q, state = self.forward({name: field[:, None] for name, field in step.items()}, state)
        return q[:, 0], state

    def decide(self, step: Mapping[str, Tensor], state: Tensor) -> tuple[Tensor, Tensor]:
        q, state = self.advance(step, state)
        return q.argmax(dim=1), state
