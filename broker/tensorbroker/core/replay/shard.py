"""One broker's part of a table that is spread over several. The shards never talk to each other.

A shard has an equal share of the table's capacity, `min_size` and `slack`. A learner weighs all of them before it
draws, so it is the learner that holds samples to the limits of the whole. A draw, which may be of no items, also says:

- `charge`: the samples to count here, whichever shard served them. So a shard that is seldom drawn from keeps up.
- `excess`: how far this shard's balance is above the average. Its writers are held as if it were not.
- `highest`: the whole table's default priority.
"""

import math

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.replay.batch import Batch
from tensorbroker.core.replay.table import WRONG_VERB, Table
from tensorbroker.core.resource import Outcome, Scope, ago
from tensorbroker.protocol import SHARD_SHIFT, Reply, Request, Settings, integer, number, share_of
from tensorbroker.wire import FLOAT64, INT64


def new_table(name: str, settings: Settings, namespace: Scope, now: float) -> Table:
    return (TableShard if settings["shard"] else Table)(name, settings, namespace, now, share_of(settings))


class TableShard(Table):
    @property
    def first_id(self) -> int:
        return self.origin + (int(self.settings["shard"][0]) << SHARD_SHIFT)

    def on_sample(self, request: Request, now: float) -> Outcome:
        raise Invalid(WRONG_VERB)

    def on_draw(self, request: Request, now: float) -> Outcome:
        """A draw never waits. It is empty if the shard has lost the items or the mass that the learner was told of."""
        args, storage = request.args, self.storage
        count, charge = (integer(f"the field {name!r}", args[name], least=0) for name in ("count", "charge"))
        self.context.limits.check("sample_bytes", 8 * charge, f"bytes of ids in a batch of {charge:,}")
        excess, highest = float(args.get("excess") or 0), number("the field 'highest'", args.get("highest") or 0)
        if not math.isfinite(excess):
            raise Invalid(f"the field 'excess' must be finite, not {quote(excess)}")
        self.require_running()
        mass = self.selector.weigh()[0] if count else 0.0
        reply: Outcome = Reply()
        if count and storage and self.choices and bool(mass) == bool(args.get("by_mass")):
            batch = Batch(self, storage, self.first_id, (INT64, FLOAT64), count, mass=mass or float(self.choices))
            if batch.is_large:
                reply = batch.gather_in_steps(self.selector, None, request.session, now)
            else:
                starts, masses = self.selector.pick(count, storage.first, storage.end)
                reply = batch.gather(starts, [masses], request.session, now)
        if charge:
            self.count_samples(charge, now)
        self.limiter.excess = excess
        self.selector.tell(highest)
        return reply

    def explain(self, request: Request, now: float) -> str:
        limiter, count = self.limiter, self.settings["shard"][1]
        behind = (limiter.balance(self.inserted, self.sampled) - limiter.excess) * count
        return (
            f"the rate limiter holds {self}: over its {count} shards, its learners are about {behind:,.0f} samples "
            f"behind samples_per_insert {limiter.samples_per_insert:g}, with slack {self.settings['slack']:,.0f}; "
            f"{ago(self.samples.last, now, 'sample')}"
        )
