"""What a table does as one broker's part of a table that is spread over several. The shards never talk to each other.

A shard has an equal share of the table's capacity, `min_size` and `slack`. A learner weighs all of them before it
draws, so it is the learner that holds samples to the limits of the whole. A draw, which may be of no items, also says:

- `charge`: the samples to count here, whichever shard served them. So a shard that is seldom drawn from keeps up.
- `excess`: how far this shard's balance is above the average. Its writers are held as if it were not.
- `highest`: the whole table's default priority.
"""

import math
from typing import TYPE_CHECKING

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.replay.batch import Batch
from tensorbroker.core.replay.selectors import Prioritized
from tensorbroker.core.resource import ago
from tensorbroker.protocol.server_session import Reply, Request
from tensorbroker.protocol.settings import integer, number
from tensorbroker.wire.schema import FLOAT64, INT64

if TYPE_CHECKING:
    from tensorbroker.core.replay.table import Table


def weigh(table: "Table", now: float) -> Reply:
    table.require_running()
    sampler, last = _prioritized(table), table.inserts.last
    return Reply(
        {
            "size": table.size,
            "mass": sampler.tree.total() if sampler else 0.0,
            "inserted": table.inserted,
            "balance": float(table.limiter.balance(table.inserted, table.sampled)),
            "idle": None if last is None else now - last,
            "highest": max(sampler.highest, sampler.highest_before) if sampler else 0.0,
            "told": sampler.elsewhere if sampler else 0.0,
            "limits": [table.settings[name] for name in ("min_size", "samples_per_insert", "slack")],
            "item_bytes": table.storage.schema.item_bytes if table.storage else 0,
        }
    )


def draw(table: "Table", request: Request, now: float) -> Reply:
    """It never waits. It draws nothing if it has lost the items or the mass that the learner was told of."""
    args, storage, sampler = request.args, table.storage, _prioritized(table)
    count, charge = (integer(f"the field {name!r}", args[name], least=0) for name in ("count", "charge"))
    table.context.limits.check("sample_bytes", 8 * charge, f"bytes of ids in a batch of {charge:,}")
    excess, highest = float(args.get("excess") or 0), number("the field 'highest'", args.get("highest") or 0)
    if not math.isfinite(excess):
        raise Invalid(f"the field 'excess' must be finite, not {quote(excess)}")
    table.require_running()
    reply, mass = Reply(), sampler.tree.total() if sampler and count else 0.0
    if count and storage and bool(mass) == bool(args.get("by_mass")):
        batch = Batch(table, storage, (INT64, FLOAT64), count)
        slots, masses = storage.sampler.pick(count, storage.first, storage.end)
        reply = batch.gather(slots, [masses], request.session, now)
        reply.result["mass"] = mass or float(table.size)
    if charge:
        table.count_samples(charge, now)
    table.limiter.excess = excess
    if sampler:
        sampler.elsewhere = highest
    return reply


def explain(table: "Table", now: float) -> str:
    limiter, count = table.limiter, table.settings["shard"][1]
    behind = (limiter.balance(table.inserted, table.sampled) - limiter.excess) * count
    return (
        f"the rate limiter holds {table}: over its {count} shards, its learners are about {behind:,.0f} samples "
        f"behind samples_per_insert {limiter.samples_per_insert:g}, with slack {table.settings['slack']:,.0f}; "
        f"{ago(table.samples.last, now, 'sample')}"
    )


def _prioritized(table: "Table") -> Prioritized | None:
    storage = table.storage
    return storage.sampler if storage is not None and isinstance(storage.sampler, Prioritized) else None
