"""Everything that can be tuned: `QSettings`, and the shape of a window. The defaults suit classic control."""

from dataclasses import dataclass

from tensorbroker_workers.q_learning.settings import QSettings


@dataclass(frozen=True)
class Settings(QSettings):
    FRACTIONS = (*QSettings.FRACTIONS, "max_share")
    MAY_BE_ZERO = (*QSettings.MAY_BE_ZERO, "burn_in")

    # The windows
    burn_in: int = 4
    """Steps at a window's start that only bring its stored state up to date."""
    unroll: int = 16
    """Steps after those, which are learned from."""
    stride: int = 8
    """Steps between the starts of an episode's windows."""
    max_share: float = 0.9
    """The share of a window's priority that is its greatest error. The rest is its mean error."""

    # The shared settings whose defaults differ from Ape-X's
    alpha: float = 0.9
    beta: float = 0.6
    samples_per_insert: float = 8.0
    width: int = 64
    batch_size: int = 32
    target_every: int = 50
    publish_every: int = 10

    @property
    def length(self) -> int:
        """Steps in a window. The last `n_step` only serve the targets of those before them."""
        return self.burn_in + self.unroll + self.n_step

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.burn_in + self.stride > self.unroll:
            raise ValueError(
                f"unroll {self.unroll} is less than burn_in {self.burn_in} + stride {self.stride}, "
                "so some steps would never be learned from"
            )
        if self.capacity < self.num_envs * self.length:
            raise ValueError(
                f"capacity {self.capacity:,} can't hold a window of {self.length} steps "
                f"for each of {self.num_envs} environments"
            )


PRESETS = {
    "control": Settings(),
    "minatar": Settings(min_size=5_000, width=128, learning_rate=1e-3, target_every=100),
    # The paper's settings, with a quarter of its table.
    "atari": Settings(
        gamma=0.997,
        burn_in=40,
        unroll=80,
        stride=40,
        send_every=40,
        capacity=1_000_000,
        min_size=50_000,
        samples_per_insert=0.0,
        width=512,
        layer_norm=False,
        batch_size=64,
        learning_rate=1e-4,
        max_grad_norm=40.0,
        target_every=2_500,
    ),
}
