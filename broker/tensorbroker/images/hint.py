"""Tells a writer, from its first batch, that its table stores the same data many times over."""

from collections.abc import Sequence

from tensorbroker._errors import log, quote
from tensorbroker.wire import Array, Column, Schema

_LARGE = 4096  # A field of integers is worth a hint from this many bytes on, and one of floats from four times as many.
_WIDEST = 3  # No side of an image is more than so many times the other.


def hint_at_repeats(table: str, schema: Schema, columns: Sequence[Array]) -> None:
    images, sequences = {}, []
    for name, field, column in zip(schema.names, schema.columns, columns, strict=False):
        if len(field.shape) < 2 or field.nbytes < (_LARGE if field.dtype.kind in "iub" else 4 * _LARGE):
            continue
        if len(field.shape) == 2 and _slides(column):
            sequences.append(name)
        elif dimensions := _image_dimensions(field):
            images[name] = dimensions
    if images:
        message = "replay %s stores image fields whole; create it with frames=%s to send and store each frame once"
        log.warning(message, quote(table), quote(images))
    if sequences:
        message = (
            "replay %s stores overlapping sequences whole, in %s; with length= and stream(), a step is stored once"
        )
        log.warning(message, quote(table), quote(sequences))


def _image_dimensions(field: Column) -> int | None:
    dimensions = 3 if len(field.shape) > 2 and field.shape[-1] <= 4 else 2
    shorter, longer = sorted(field.shape[-dimensions:][:2])
    return dimensions if longer <= _WIDEST * shorter else None


def _slides(column: Array) -> bool:
    """Whether the second item begins with the later half of the first, or more, and none of its rows repeats."""
    if len(column) < 2:
        return False
    first, second = ([row.tobytes() for row in item] for item in column[:2])
    if len(set(first)) < len(first) or second[0] not in first[1 : len(first) // 2 + 1]:
        return False
    by = first.index(second[0])
    return first[by:] == second[:-by]
