"""Joins the shards' parts of a batch, in a random order, so that any slice of it is a sample of the whole table."""

import numpy as np

from tensorbroker.client.shards.sampler import Round
from tensorbroker.images.codec import Allocate, Images, codec_for
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.schema import FLOAT64, INT64, Schema, schema_of


def merge(round: Round, limits: Limits, rng: np.random.Generator, allocate: Allocate) -> tuple[Schema, list[Array]]:
    """The batch's ids, weights and probabilities, and then its columns."""
    count, result = round.header["count"], round.parts[0].result
    schema = schema_of(result["schema"], limits)
    framing = codec_for(schema, result.get("frames"), True)
    form = [INT64, FLOAT64, *framing.columns]
    merged = [allocate((count, *column.shape), column.dtype) for column in form]
    ids, masses, *columns = merged
    groups: list[list[Images]] = [[] for _ in framing.groups]
    places = rng.permutation(count)
    for part, value in zip(round.parts, round.received, strict=True):
        if part.result["schema"] != schema.data:  # two writers fixed the fields, each without the other's shard
            schema.require(schema_of(part.result["schema"], limits))
        mine, places = places[: part.header["count"]], places[part.header["count"] :]
        arrays, frames = framing.split(value, form, len(mine), part.result.get("sections"))
        for whole, array in zip(merged, arrays, strict=True):
            whole[mine] = array
        for group, earlier, new in zip(framing.groups, groups, frames, strict=True):
            for field in group.fields:  # they hold positions among the part's frames, which follow the earlier parts'
                columns[field][mine] += sum(len(other.numbers) for other in earlier)
            earlier.append(new)
    joined = [Images(*map(np.concatenate, zip(*pieces, strict=True))) for pieces in groups]
    weights = (masses.min() / masses) ** round.header["beta"]
    chances = [weights.astype(np.float32), (masses / sum(round.masses.values())).astype(np.float32)]
    return schema, [ids, *chances, *framing.expanded(columns, joined, allocate)]
