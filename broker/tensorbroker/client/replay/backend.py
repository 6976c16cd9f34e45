"""What the handle of a table needs of its brokers, and the backend of one broker. `shards/` has that of several."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from tensorbroker.client.connection import Carrier, Connection
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.registry import settings_in
from tensorbroker.client.replay.state import Description, TableState
from tensorbroker.images.codec import Allocate, codec_for
from tensorbroker.protocol import Call, Settings
from tensorbroker.wire import SAMPLE_INFO, Array, Header, Schema, schema_of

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

    def open(self, deadline: float | None, **fields: Any) -> Settings:
        """Asks for the table's settings, waiting for its creator. A `schema` among the fields fixes the table's."""

    def describe(self, deadline: float | None) -> D:
        """This opens the table only the first time, and after the table has changed."""

    def insert(self, table: D, columns: list[Array], prioritized: bool, deadline: float | None) -> None:
        """Waits for credit, and queues a copy of columns that fit the table. Any priorities are the last column."""

    def update(self, table: D, ids: Array, priorities: Array, deadline: float | None) -> None: ...

    def flush(self, deadline: float | None) -> None: ...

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
        """A batch's schema, and its ids, importance weights, probabilities and columns."""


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
            self._table = table = Description(settings, self._address, self.connection.status.limits)
        return table

    def insert(self, table: Description, columns: list[Array], prioritized: bool, deadline: float | None) -> None:
        inserts = self._state.inserts
        if not inserts.has_credit():
            self.connection.wait_for(inserts, inserts.has_credit, deadline)
        self._state.add_rows(table, columns, prioritized)

    def update(self, table: Description, ids: Array, priorities: Array, deadline: float | None) -> None:
        updates = self._state.updates
        if not updates.has_credit():
            self.connection.wait_for(updates, updates.has_credit, deadline)
        self._state.add_updates(table, ids, priorities)

    def flush(self, deadline: float | None) -> None:
        for writer in self._state.writers:
            self.connection.flush(writer, deadline)

    def raise_failure(self) -> None:
        for writer in self._state.writers:
            if writer.failure:
                writer.raise_failure()

    def count(self) -> int:
        self.connection.catch_up(None)
        self.raise_failure()
        return int(self.connection.call({"op": "replay.len", **self._address}).result["len"])

    def request(self, fields: Header) -> Call:
        return Call({"op": "replay.sample", **self._address, **fields})

    def is_slow(self, call: Call) -> bool:
        return "frames" in call.result

    def unpack(self, call: Call, allocate: Allocate) -> tuple[Schema, list[Array]]:
        schema = schema_of(call.result["schema"], self.connection.status.limits)
        codec = codec_for(schema, call.result.get("frames"), True)
        form = [*SAMPLE_INFO, *codec.columns]
        arrays, images = codec.split(call.received[0], form, call.header["count"], call.result.get("sections"))
        return schema, arrays[:3] + codec.expanded(arrays[3:], images, allocate)
