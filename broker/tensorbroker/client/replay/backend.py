"""What the handle of a table needs of the brokers that hold it. `single` has one broker, and `shards` several."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from tensorbroker.client.connection import Carrier, Connection
from tensorbroker.client.replay.state import Description, TableState
from tensorbroker.images.codec import Allocate
from tensorbroker.protocol import Call, Settings
from tensorbroker.wire import Array, Header, Schema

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

    def is_slow(self, call: Call) -> bool:
        """Whether `unpack` takes long enough for a thread of its own."""

    def unpack(self, call: Call, allocate: Allocate) -> tuple[Schema, list[Array]]:
        """A batch's schema, and its ids, importance weights, probabilities and columns."""
