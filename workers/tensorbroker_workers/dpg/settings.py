"""Everything that can be tuned: `SharedSettings`, and the actors' noise. The defaults suit classic control."""

from dataclasses import dataclass

from tensorbroker_workers.q_learning.settings import SharedSettings


@dataclass(frozen=True)
class Settings(SharedSettings):
    MAY_BE_ZERO = (*SharedSettings.MAY_BE_ZERO, "noise")

    noise: float = 0.3
    """The standard deviation of the Gaussian noise on the actors' actions, which run from -1 to 1."""

    # The shared settings whose defaults differ from Ape-X DQN's
    gamma: float = 0.98
    n_step: int = 3
    samples_per_insert: float = 8.0
    width: int = 64
    learning_rate: float = 1e-3
    target_every: int = 25


PRESETS = {
    "control": Settings(),
}
