"""The policy and its critic. An action is a vector of numbers from -1 to 1, which `envs` maps to the real bounds."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from tensorbroker_workers.dpg.settings import Settings
from tensorbroker_workers.envs import Env
from tensorbroker_workers.networks import MemorylessPolicy, make_torso


class PolicyAndCritic(MemorylessPolicy):
    """Two networks that share nothing, so the scale of the returns can't swamp the policy."""

    def __init__(self, env: Env, settings: Settings) -> None:
        super().__init__()
        torso = make_torso(env, settings.width, layer_norm=settings.layer_norm)
        output = nn.Linear(torso.width, env.actions)
        nn.init.uniform_(output.weight, -3e-3, 3e-3)  # The first actions are near the middle of their range.
        nn.init.zeros_(output.bias)
        self.policy = nn.Sequential(torso, output)
        self.critic = Critic(env, settings)

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What an update needs: the value of `action`, the policy's unclipped action, and the critic's slope there."""
        features, chosen = self.critic.torso(obs), self.policy(obs)
        return self.critic.value(features, action), chosen, self.critic.slope(features, chosen.clamp(-1, 1))

    def greedy(self, obs: Tensor) -> Tensor:
        action: Tensor = self.policy(obs)
        return action.clamp(-1, 1)

    @torch.no_grad()
    def returns(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The n-step return of each transition, if the policy plays on from its end."""
        next_q: Tensor = self.critic(batch["next_obs"], self.greedy(batch["next_obs"]))
        return batch["reward"] + batch["discount"] * next_q


class Critic(nn.Module):
    """Q(s, a). The action joins after the torso, so one pass of an observation serves several actions."""

    def __init__(self, env: Env, settings: Settings) -> None:
        super().__init__()
        self.torso = make_torso(env, settings.width, layer_norm=settings.layer_norm)
        hidden = nn.Linear(self.torso.width + env.actions, settings.width)
        self.head = nn.Sequential(hidden, nn.ReLU(), nn.Linear(settings.width, 1))

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        return self.value(self.torso(obs), action)

    def value(self, features: Tensor, action: Tensor) -> Tensor:
        q: Tensor = self.head(torch.cat([features, action], dim=1))
        return q.squeeze(1)

    def slope(self, features: Tensor, action: Tensor) -> Tensor:
        """dQ/da, as a constant: a loss that uses it does not train the critic."""
        action = action.detach().requires_grad_()
        return torch.autograd.grad(self.value(features.detach(), action).sum(), action)[0]
