"""Everything that can be tuned: `QSettings`, and one more. The defaults suit classic control."""

from dataclasses import dataclass

from tensorbroker_workers.q_learning.settings import QSettings


@dataclass(frozen=True)
class Settings(QSettings):
    clip_rewards: bool = False
    """Whether rewards are clipped to [-1, 1] for learning. Reported returns never are."""


PRESETS = {
    "control": Settings(),
    "minatar": Settings(n_step=3, min_size=5_000, learning_rate=1e-3, target_every=250),
    # The paper's settings, with Adam in place of RMSProp.
    "atari": Settings(
        n_step=3,
        clip_rewards=True,
        send_every=8,
        capacity=2_000_000,
        min_size=50_000,
        samples_per_insert=0.0,
        width=512,
        layer_norm=False,
        batch_size=512,
        learning_rate=6.25e-5,
        max_grad_norm=40.0,
        target_every=2_500,
        publish_every=50,
    ),
}
