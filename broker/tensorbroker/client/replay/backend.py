"""What the handle of a table needs of its brokers, and the backend of one broker. `shards/` has that of several."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from tensorbroker.client.connection import Carrier, Connection
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.registry import settings_in
from tensorbroker.client.replay.description import APART, PACED, UNPACED, Description, Pace
from tensorbroker.client.replay.state import TableState
from tensorbroker.images.codec import Allocate, ImageCodec, codec_for
from tensorbroker.images.hint import hint_at_repeats
from tensorbroker.protocol import Call, Settings
from tensorbroker.protocol.settings import flag
from tensorbroker.protocol.steps import sample_columns
from tensorbroker.wire import SAMPLE_INFO, Array, Column, Header, Limits, Schema, schema_of

D = TypeVar("D", bound=Description)


class Backend(Protocol[D]):
    """One table in one process, for all the handles that passed the same settings. Any thread may call it."""

    connection: Connection  # This leads to the only broker, or to the first shard.
    carrier: Carrier
    states: Sequence[TableState]  # There is one for each broker.

    def hurry_inserts(self) -> None:
        for state in self.states:
            if not state.inserts.is_idle:
                state.inserts.hurry()

    def write(
        self,
        table: D,
        columns: list[Array],
        prioritized: bool,
        paced: bool,
        deadline: float | None,
        after: Sequence[int] = (),
    ) -> Pace:
        """`insert`, for what a user has passed. It never passes the inserts up to `after`, in each broker's queue."""
        state, pace = self.states[0], PACED
        if not state.hinted and table.schema is not None and not table.settings["frames"]:
            state.hinted = True
            hint_at_repeats(state.name, table.schema, columns)
        if paced is not True and not flag("paced", paced) and table.is_limited:
            if self._is_behind(held := [each.paced_until for each in self.states]):
                self.catch_up(deadline)  # Any that are left after this are held by the limiter.
            pace = APART if self._is_behind(held) and not self._is_behind(after) else UNPACED
        self.insert(table, columns, prioritized, pace, deadline)
        return pace

    def bounds(self, deadline: float | None) -> list[Header]:
        """How far each broker's part of the table reaches. It is the one request that never waits for a creator."""
        return [self.ask(shard, "scan", deadline, start=0, count=0, size=0).result for shard in range(len(self.states))]

    def _is_behind(self, ends: Sequence[int]) -> bool:
        return any(state.inserts.answered < end for state, end in zip(self.states, ends, strict=False))

    def open(self, deadline: float | None, **fields: Any) -> Settings:
        """Asks for the table's settings, waiting for its creator. A `schema` among the fields fixes the table's."""

    def describe(self, deadline: float | None) -> D:
        """This opens the table only the first time, and after the table has changed."""

    def insert(self, table: D, columns: list[Array], prioritized: bool, pace: Pace, deadline: float | None) -> None:
        """Waits for credit, and queues a copy of columns that fit the table. Any marks follow, then any priorities."""

    def update(self, table: D, fields: tuple[int, ...] | None, columns: list[Array], deadline: float | None) -> None:
        """Likewise for ids, and their new values of these fields, or with None their priorities."""

    def flush(self, deadline: float | None, *, only_apart: bool = False) -> None: ...

    def catch_up(self, deadline: float | None) -> None:
        """Waits for the background writes that nothing holds up."""

    def ask(self, shard: int, verb: str, deadline: float | None, **fields: Any) -> Call:
        """One call to one broker."""

    def raise_failure(self) -> None:
        """Raises what has gone wrong in the background, once."""

    def count(self) -> int: ...

    def request(self, fields: Header) -> Call:
        """A call for one batch, to be posted to `carrier`."""

    def is_outdated(self, call: Call) -> bool:
        """Whether a part of this batch came from a shard whose table has since been removed."""
        return False

    def is_slow(self, call: Call) -> bool:
        """Whether `unpack` takes long enough for a thread of its own."""

    def unpack(self, call: Call, allocate: Allocate) -> tuple[Schema, list[Array]]:
        """A batch's schema, and its ids, importance weights, probabilities and columns, then any steps' ids."""


class SingleBroker(Backend[Description]):
    """A table that one broker holds, so that each call is one request."""

    def __init__(self, connector: Connector, addresses: Sequence[Header]) -> None:
        self.connection = self.carrier = connector.connection
        (self._address,) = addresses
        self._state = self.connection.resource(TableState, self._address["name"])
        self.states = [self._state]
        self._table: Description | None = None

    def open(self, deadline: float | None, **fields: Any) -> Settings:
        return settings_in(self.connection.run(self._state.opening(self._address, deadline, **fields)))

    def describe(self, deadline: float | None) -> Description:
        table = self._table
        if table is None or table.settings is not self._state.settings:
            opened, shared = self.open(deadline), self._state.settings  # Opening also checks the handle's settings.
            settings = shared if shared is not None and shared == opened else opened
            self._table = table = Description(
                settings, self._address, self.connection.status.limits, self._state.tuple_names
            )
        return table

    def insert(
        self, table: Description, columns: list[Array], prioritized: bool, pace: Pace, deadline: float | None
    ) -> None:
        rows = len(columns[0])
        if (
            pace is PACED
            and 0 < rows <= table.joined_rows
            and self._state.add_joined(table, columns, rows, prioritized)
        ):
            return
        batcher = self._state.batcher(pace)
        if not batcher.has_credit():
            self.connection.wait_for(batcher, batcher.has_credit, deadline)
        self._state.add_rows(table, columns, prioritized, pace)

    def update(
        self, table: Description, fields: tuple[int, ...] | None, columns: list[Array], deadline: float | None
    ) -> None:
        batcher = self._state.updates
        if not batcher.has_credit():
            self.connection.wait_for(batcher, batcher.has_credit, deadline)
        self._state.add_updates(table, fields, columns)

    def flush(self, deadline: float | None, *, only_apart: bool = False) -> None:
        self._state.flushes += 1
        for writer in [self._state.updates] if only_apart else self._state.writers:
            self.connection.flush(writer, deadline)

    def catch_up(self, deadline: float | None) -> None:
        self.connection.catch_up(deadline)

    def ask(self, shard: int, verb: str, deadline: float | None, **fields: Any) -> Call:
        return self.connection.call({"op": f"replay.{verb}", **self._address, **fields}, deadline=deadline)

    def raise_failure(self) -> None:
        for writer in self._state.writers:
            if writer.failure:
                writer.raise_failure()

    def count(self) -> int:
        self.catch_up(None)
        self.raise_failure()
        return int(self.ask(0, "len", None).result["len"])

    def request(self, fields: Header) -> Call:
        return Call({"op": "replay.sample", **self._address, **fields})

    def is_slow(self, call: Call) -> bool:
        return "frames" in call.result

    def unpack(self, call: Call, allocate: Allocate) -> tuple[Schema, list[Array]]:
        codec, columns = form_of(call.result, self.connection.status.limits)
        form = [*SAMPLE_INFO, *columns]
        arrays, images = codec.split(call.received[0], form, call.header["count"], call.result.get("sections"))
        return codec.schema, arrays[:3] + codec.expanded(arrays[3:], images, allocate)


def form_of(reply: Header, limits: Limits) -> tuple[ImageCodec, list[Column]]:
    """How the items in the reply to a sample travel, and the columns of one."""
    schema = schema_of(reply["schema"], limits, reply.get("tuple_names"))
    codec = codec_for(schema, reply.get("frames"), reply.get("compress", True))
    return codec, sample_columns(codec.columns, reply.get("length"))
