"""The policy and its critic."""

import torch
from torch import Tensor, nn

from tensorbroker_workers.acer.settings import Settings
from tensorbroker_workers.envs import Env
from tensorbroker_workers.networks import MemorylessPolicy, make_torso


class ActorCritic(MemorylessPolicy):
    """Two networks that share nothing, so the scale of the returns can't swamp the policy, and actors need only one."""

    def __init__(self, env: Env, settings: Settings) -> None:
        super().__init__()
        self.policy = policy_network(env, settings)
        self.critic = Critic(env, settings)

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's probability, and its value."""
        return self.policy(obs), self.critic(obs)

    def greedy(self, obs: Tensor) -> Tensor:
        probs: Tensor = self.policy(obs)
        return probs.argmax(dim=1)


def policy_network(env: Env, settings: Settings) -> nn.Module:
    """Gives each action's probability. It starts uniform, so all copies agree before any weights are published."""
    torso = make_torso(env, settings.width, layer_norm=True)
    logits = nn.Linear(torso.width, env.actions)
    nn.init.zeros_(logits.weight)
    nn.init.zeros_(logits.bias)
    return nn.Sequential(torso, logits, nn.Softmax(dim=1))


class Critic(nn.Module):
    """Q(s, a) = level + common(s) + own(s, a), so that the value of a rarely taken action keeps up with the others.

    The learner moves `level` directly. Layers that had to climb to a return of, say, -100 for every state would forget
    how to tell states apart on the way.
    """

    level: Tensor

    def __init__(self, env: Env, settings: Settings) -> None:
        super().__init__()
        self.torso = make_torso(env, settings.width, layer_norm=True)
        self.common = nn.Linear(self.torso.width, 1)
        self.own = nn.Linear(self.torso.width, env.actions)
        self.register_buffer("level", torch.zeros(()))

    def forward(self, obs: Tensor) -> Tensor:
        features = self.torso(obs)
        q: Tensor = self.level + self.common(features) + self.own(features)
        return q
