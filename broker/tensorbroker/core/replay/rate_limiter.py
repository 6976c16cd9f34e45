"""Holds inserts and samples to a ratio.

The balance is the samples that the learners are owed: `samples_per_insert` for each paced insert past `min_size`,
less those they have had. It is checked before a request, and that request may overshoot, so one side can always move
whatever the sizes of the batches.
"""

from dataclasses import dataclass


@dataclass(slots=True)
class RateLimiter:
    min_size: int
    samples_per_insert: float | None
    slack: float | None
    excess: float = 0.0  # A shard's balance is so far above the average of the table's shards.
    unpaced: int = 0  # So many of the inserts past `min_size` have earned no samples.

    def excuse(self, start: int, stop: int) -> None:
        """Items `start` to `stop` earn no samples."""
        self.unpaced += max(stop - max(start, self.min_size), 0)

    def balance(self, inserted: int, sampled: int) -> float:
        return (inserted - self.min_size - self.unpaced) * (self.samples_per_insert or 0) - sampled

    def may_insert(self, inserted: int, sampled: int) -> bool:
        return self.slack is None or self.balance(inserted, sampled) - self.excess <= self.slack

    def may_sample(self, inserted: int, sampled: int) -> bool:
        return inserted >= self.min_size and (self.slack is None or self.balance(inserted, sampled) >= -self.slack)
