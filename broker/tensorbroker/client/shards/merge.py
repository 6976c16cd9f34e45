"""Joins the shards' parts of a batch, in a random order, so that any slice of it is a sample of the whole table."""

import numpy as np

from tensorbroker.client.shards.sampler import Round
from tensorbroker.images.codec import Allocate, Images, codec_for
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.schema import FLOAT64, INT64, Schema, schema_of


def merge(round: Round, limits: Limits, rng: np.random.Generator, allocate: Allocate) -> tuple[Schema, list[Array]]:
    """The batch's ids, importance weights and probabilities, and then its columns."""
    count, result = round.header["count"], round.parts[0].result
    schema = schema_of(result["schema"], limits)
    codec = codec_for(schema, result.get("frames"), True)
    form = [INT64, FLOAT64, *codec.columns]
    merged = [allocate((count, *column.shape), column.dtype) for column in form]
    ids, masses, *columns = merged
    groups: list[list[Images]] = [[] for _ in codec.groups]
    places = rng.permutation(count)
    for part, value in zip(round.parts, round.received, strict=True):
        if part.result["schema"] != schema.data:  # Two writers fixed the fields, each while the other's shard was down.
            schema.require(schema_of(part.result["schema"], limits))
        rows, places = places[: part.header["count"]], places[part.header["count"] :]
        arrays, images = codec.split(value, form, len(rows), part.result.get("sections"))
        for whole, array in zip(merged, arrays, strict=True):
            whole[rows] = array
        for group, earlier, new in zip(codec.groups, groups, images, strict=True):
            for field in group.fields:  # These are positions among this part's images, which follow the earlier parts'.
                columns[field][rows] += sum(len(other.numbers) for other in earlier)
            earlier.append(new)
    joined = [Images(*map(np.concatenate, zip(*pieces, strict=True))) for pieces in groups]
    weights = ((masses.min() / masses) ** round.header["beta"]).astype(np.float32)
    probabilities = (masses / sum(round.masses.values())).astype(np.float32)
    return schema, [ids, weights, probabilities, *codec.expanded(columns, joined, allocate)]
