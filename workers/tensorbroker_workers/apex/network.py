"""The dueling Q-network."""

from torch import Tensor, nn

from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.envs import Env
from tensorbroker_workers.networks import Policy, Torso


class QNetwork(Policy):
    """Q(s, a) = V(s) + A(s, a) - mean A(s, .)"""

    def __init__(self, env: Env, settings: Settings) -> None:
        super().__init__()
        self.torso = Torso(env, settings.width, layer_norm=settings.layer_norm)
        self.value = nn.Linear(settings.width, 1)
        self.advantage = nn.Linear(settings.width, env.actions)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.torso(obs)
        advantage = self.advantage(features)
        q: Tensor = self.value(features) + advantage - advantage.mean(dim=1, keepdim=True)
        return q

    def greedy(self, obs: Tensor) -> Tensor:
        return self.forward(obs).argmax(dim=1)
