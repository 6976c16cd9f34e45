"""A table's background writes, joined column by column."""

import functools
from collections.abc import Iterable, Sequence

from tensorbroker.client.batcher import Batcher, Write
from tensorbroker.images.dedup import Encoded, sections
from tensorbroker.protocol import Call
from tensorbroker.wire import Value, padding


class ColumnBatcher(Batcher):
    """The data of a write is a tuple of each column's bytes, or is `Encoded` if the table has images."""

    def _join(self, writes: list[Write]) -> Call:
        header, batches = {**writes[0].header, "count": sum([write.rows for write in writes])}, [w.data for w in writes]
        if not isinstance(batches[0], Encoded):
            return Call(header, [_join(zip(*batches, strict=True))])
        call = Call({**header, "floor": batches[-1].floor})
        if len(writes) > 1:  # If they do not fit together, the broker takes them as long as this one fits alone.
            credits = [write.credit for write in writes]
            index = credits.index(max(credits))
            start = sum([write.rows for write in writes[:index]])
            call.header["heaviest"] = start, start + writes[index].rows
        _attach_images(batches, call, whole=False)
        call.make_whole = functools.partial(_attach_images, batches, whole=True)
        return call


def _attach_images(batches: list[Encoded], call: Call, *, whole: bool) -> None:
    images = sections(batches, whole=whole)
    call.header["sections"] = list(map(len, images))
    call.values = [_join([*zip(*(batch.columns for batch in batches), strict=True), *zip(images)])]


def _join(columns: Iterable[Sequence[bytes]]) -> Value:
    """Each column's pieces end to end, with every column aligned."""
    pieces: list[bytes] = []
    size = 0
    for column in columns:
        if length := sum(map(len, column)):
            pieces.append(padding(size))
            size += len(pieces[-1]) + length
            pieces += column
    return Value(b"", size, [b"".join(pieces)])
