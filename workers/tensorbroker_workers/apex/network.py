"""The dueling Q-network."""

from torch import Tensor, nn

from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.envs import Env
from tensorbroker_workers.networks import MemorylessPolicy, make_torso
from tensorbroker_workers.q_learning.values import dueling


class QNetwork(MemorylessPolicy):
    def __init__(self, env: Env, settings: Settings) -> None:
        super().__init__()
        self.torso = make_torso(env, settings.width, layer_norm=settings.layer_norm)
        self.value = nn.Linear(self.torso.width, 1)
        self.advantage = nn.Linear(self.torso.width, env.actions)

    def forward(self, obs: Tensor) -> Tensor:
        features = self.torso(obs)
        return dueling(self.value(features), self.advantage(features))

    def greedy(self, obs: Tensor) -> Tensor:
        return self.forward(obs).argmax(dim=1)
