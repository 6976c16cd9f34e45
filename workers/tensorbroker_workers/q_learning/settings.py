"""The settings that Ape-X, R2D2 and DPG share. The defaults are those of Ape-X for classic control."""

from dataclasses import dataclass
from typing import ClassVar

from tensorbroker_workers.options import check_ranges


@dataclass(frozen=True)
class SharedSettings:
    FRACTIONS: ClassVar[tuple[str, ...]] = ("gamma", "beta")
    MAY_BE_ZERO: ClassVar[tuple[str, ...]] = ("samples_per_insert",)

    # The returns
    gamma: float = 0.99
    """The discount per step."""
    n_step: int = 5
    """Rewards summed before a target bootstraps."""

    # The actors
    num_envs: int = 16
    """Environments in each actor."""
    send_every: int = 16
    """Steps of an actor's environments between its inserts, after each of which it loads the newest weights."""

    # The table
    capacity: int = 100_000
    """Steps kept."""
    min_size: int = 2_000
    """Steps needed before learning starts."""
    alpha: float = 0.6
    """How strongly priorities shape the sampling."""
    beta: float = 0.4
    """How much of that bias the importance weights undo."""
    samples_per_insert: float = 4.0
    """The broker holds the actors or the learner back to keep this ratio; 0 lets both run free."""

    # The learner
    width: int = 128
    """Units in the network's hidden layers."""
    layer_norm: bool = True
    """Whether those layers are normalised."""
    batch_size: int = 128
    """Transitions or windows in one update."""
    learning_rate: float = 2e-3
    """Adam's step size."""
    max_grad_norm: float = 10.0
    """Gradients are clipped to this norm."""
    target_every: int = 100
    """Updates between copies to the target network."""
    publish_every: int = 20
    """Updates between versions of the weights."""

    def __post_init__(self) -> None:
        check_ranges(self, fractions=self.FRACTIONS, may_be_zero=self.MAY_BE_ZERO)
        if self.min_size > self.capacity:
            raise ValueError(f"min_size {self.min_size:,} is more than a table of capacity {self.capacity:,} can hold")


@dataclass(frozen=True)
class QSettings(SharedSettings):
    """Discrete actions are explored on a ladder of epsilons, with one of an actor's environments on each rung."""

    FRACTIONS = (*SharedSettings.FRACTIONS, "epsilon")
    MAY_BE_ZERO = (*SharedSettings.MAY_BE_ZERO, "epsilon_exponent")

    epsilon: float = 0.4
    """The chance of a random action on the top rung."""
    epsilon_exponent: float = 7.0
    """The bottom rung is epsilon ** (1 + epsilon_exponent)."""
