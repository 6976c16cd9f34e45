"""The reply that carries a sample: ids, what the sampler says of each item, then the table's columns."""

from typing import TYPE_CHECKING, Any

from tensorbroker.core.replay.storage import Contents
from tensorbroker.images import codec as framing
from tensorbroker.protocol.server_session import Reply, Session
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.schema import Column, measure, split
from tensorbroker.wire.value import fill, span

if TYPE_CHECKING:
    from tensorbroker.core.replay.table import Table


class Batch:
    def __init__(self, table: "Table", contents: Contents, info: tuple[Column, ...], count: int) -> None:
        """Raises if it would be too large, before anything is drawn."""
        self._table, self._contents, self._form = table, contents, [*info, *contents.schema.columns]
        self._size = measure(self._form, count)
        table.commons.limits.check("sample_bytes", self._size, f"bytes in a batch of {count:,}")

    def gather(self, slots: Array, chances: list[Array], session: Session, now: float) -> Reply:
        table, contents = self._table, self._contents
        info = [(slots - contents.first) % contents.ring.slots + (contents.first + table.first_id), *chances]
        result: dict[str, Any] = {"schema": contents.schema.data}
        if contents.framing.reels and contents.framing.compress:  # the learner expands them
            columns, reels = contents.rows(slots)
            arrays = [*info, *columns, *(section for frames in reels for section in frames)]
            value = table.commons.allocate(session, span(arrays), now)
            fill(value.frames[0], arrays)
            result |= {"frames": table.settings["frames"], "sections": framing.section_sizes(reels)}
        else:
            value = table.commons.allocate(session, self._size, now)
            outs = split(value, self._form, len(slots))
            for out, column in zip(outs, info, strict=False):
                out[...] = column
            contents.gather(slots, outs[len(info) :])
        return Reply(result, [value])
