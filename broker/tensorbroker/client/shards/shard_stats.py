"""What the shards said of themselves at one moment, and what follows for the whole table. No I/O.

The limiter's balance is the sum of the shards' balances. A batch is charged mostly to those with the highest, which
keeps them level. So each shard can hold its own writers, and the sum hardly moves when one is lost.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorbroker.protocol.steps import why_no_window
from tensorbroker.wire import Array, Header


class Portion(NamedTuple):
    items: int
    charge: int  # The shard's limiter counts so many items or windows, whichever shard serves them.


class ShardStats:
    def __init__(self, replies: Mapping[int, Header], out_of_reach: int = 0) -> None:
        """`replies` are to replay.weigh, by shard. `out_of_reach` counts the other shards' inserts, as last seen."""
        self.replies = replies
        sizes, masses, balances = (
            np.array([reply[field] for reply in replies.values()], float) for field in ("size", "mass", "balance")
        )
        self._windows = [reply["windows"] for reply in replies.values() if reply.get("windows")]
        self._length = self._windows[0]["length"] if self._windows else 1
        choices = np.array([each["count"] for each in self._windows], float) if self._windows else sizes
        self.by_mass = bool(masses.any())  # Otherwise every priority is zero, or there are none.
        self.masses = dict(zip(replies, (masses if self.by_mass else choices).tolist(), strict=True))
        self.highest: float = max(reply["highest"] for reply in replies.values())
        self.item_bytes: int = max(reply["item_bytes"] for reply in replies.values())
        self._size, self._balances = int(sizes.sum()), balances.clip(-1e300, 1e300)
        self._min_size, self._ratio, self._slack = next(iter(replies.values()))["limits"]
        inserted = out_of_reach + sum(reply["inserted"] for reply in replies.values())
        self._lacks_windows = inserted >= self._min_size and bool(self._size) and not choices.any()
        self._evicts = any(reply["inserted"] > reply["size"] for reply in replies.values())
        self._filling = inserted < self._min_size or not choices.any()

    @property
    def limited(self) -> bool:
        return self._ratio is not None

    def may_sample(self) -> bool:
        return not self._filling and (not self.limited or self._balances.sum() >= -self._slack)

    def split(self, count: int, rng: np.random.Generator) -> dict[int, Portion]:
        """Each shard's portion of a batch. The batch counts against the limiter from now on."""
        charges = counts = _multinomial(count, np.array(list(self.masses.values())), rng)
        if self.limited:
            charges = _multinomial(
                count, (self._balances - self._balances.min()) / self._length + count / len(counts), rng
            )
            self._balances -= charges * self._length
        return dict(zip(self.replies, map(Portion, counts.tolist(), charges.tolist()), strict=True))

    def draw_fields(self, count: int, charge: int) -> Header:
        return {"count": count, "charge": charge, "by_mass": self.by_mass, "highest": self.highest}

    def excesses(self) -> dict[int, float]:
        """How far each balance is above the mean. A shard that knows lets its writers in whenever learners are held."""
        level = min(self._balances.mean(), 0) if self._filling else self._balances.mean()
        return dict(zip(self.replies, (self._balances - level).tolist(), strict=True))

    def explain(self, table: str, shards: int) -> str:
        idle = min((reply["idle"] for reply in self.replies.values() if reply["idle"] is not None), default=None)
        last = "no insert yet" if idle is None else f"last insert {idle:.0f} s ago"
        where = f"its {shards} shards" if len(self.replies) == shards else f"{len(self.replies)} of its {shards} shards"
        if self._lacks_windows:
            joined = {name: sum(each[name] for each in self._windows) for name in ("open_episodes", "ended_episodes")}
            longest = max(self._windows, key=lambda each: each["longest_episode"])
            why = why_no_window(longest | joined, self._evicts)
            return f"{table} has no window among its steps on {where}: {why}"
        if self._filling:
            return f"{table} holds {self._size:,} of min_size {self._min_size:,} on {where}; {last}"
        return (
            f"the rate limiter holds {table}: over {where}, its learners are {-self._balances.sum():,.0f} samples "
            f"ahead of samples_per_insert {self._ratio:g}, with slack {self._slack:,.0f}; {last}"
        )


def _multinomial(count: int, weights: Array, rng: np.random.Generator) -> Array:
    return rng.multinomial(count, weights / weights.sum())
