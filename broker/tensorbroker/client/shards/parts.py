"""Opens a table on every shard. The first that is up fixes its settings and fields, and the rest are given those."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from tensorbroker._errors import Unavailable
from tensorbroker.client.cluster import Cluster, Shard, raise_any
from tensorbroker.client.registry import settings_in
from tensorbroker.client.replay.state import TableState
from tensorbroker.client.shards.shard_stats import ShardStats
from tensorbroker.protocol import CHORE, Call, Settings
from tensorbroker.wire import Header, header

_LOOK_AROUND = 2.0  # Seconds without the table on the first shard. A deletion reaches the others well within them.


class TableParts:
    """A table's address and state on each shard, by the shard's index. Any thread may use them."""

    def __init__(self, cluster: Cluster, addresses: Sequence[Header]) -> None:
        self.cluster, self.addresses = cluster, addresses
        self.name: str = addresses[0]["name"]
        self.states = [shard.connection.resource(TableState, self.name) for shard in cluster.shards]
        self._holders: list[Shard] = []  # These shards had the table when it was last opened.

    def call(self, shard: Shard, verb: str, **fields: Any) -> Call:
        """A request that never waits for the table."""
        return Call({"op": f"replay.{verb}", **self.addresses[shard.index], **fields}, lane=CHORE)

    def level(self, stats: ShardStats) -> None:
        """Tells each shard how far its balance is above the average, so that it lets its writers in."""
        for index, excess in stats.excesses().items():
            shard = self.cluster.shards[index]
            shard.connection.post(self.call(shard, "draw", **stats.draw_fields(0, 0), excess=excess, timeout=0))

    def attach(self, deadline: float | None) -> Settings:
        """The table's settings. It asks only the first time, and after a shard has said that the table is gone."""
        known = [self.states[shard.index].settings for shard in self._holders]
        return (known and all(known) and known[0]) or self.open(deadline)

    def open(self, deadline: float | None, **fields: Any) -> Settings:
        found = None
        while found is None:
            found = self._find(self.cluster.await_live(deadline)[0], deadline, fields)
        source, settings = found
        origin = self.states[source.index]
        removal = origin.last_removal
        wanted = {shard: settings | {"shard": shard.connection.options.shard} for shard in self.cluster.shards}
        del wanted[source]
        for shard in wanted:
            self.states[shard.index].tuple_names = origin.tuple_names
        calls = {shard: self._opening(shard, settings=header.dumps(wanted[shard])) for shard in wanted if shard.is_up()}
        answers = self.cluster.ask(calls, deadline)
        raise_any(answers.values())
        for shard in wanted.keys() - answers.keys():  # It gets the table on its return, unless that is gone by then.
            state = self.states[shard.index]
            shard.connection.post(
                functools.partial(state.create, wanted[shard], lambda: origin.last_removal == removal)
            )
        self._holders = [source, *answers]
        return settings

    def _find(self, first: Shard, deadline: float | None, fields: Header) -> tuple[Shard, Settings] | None:
        """Waits for the table's creator. Returns None if the shard goes down first."""
        call, elsewhere, due = self._opening(first, deadline=deadline, **fields), {}, time.monotonic() + _LOOK_AROUND

        def step(seconds: float) -> bool:
            nonlocal due
            if not call.wait(seconds) and time.monotonic() >= due:  # The shard may have lost the table in a restart.
                others = {shard: self._opening(shard, timeout=0) for shard in self.cluster.live() if shard is not first}
                elsewhere.update({shard: had for shard, had in self.cluster.ask(others).items() if not had.error})
                due = time.monotonic() + _LOOK_AROUND
            return call.done or bool(elsewhere) or not first.is_up()

        try:
            first.connection.post(call)
            first.connection.wait(step, lambda: first.connection.explain(call), None)
            if call.done and not isinstance(call.error, Unavailable):
                raise_any([call])
                return first, settings_in(call)
        finally:
            if not call.done:
                first.connection.abandon(call)
        return next(((shard, settings_in(had)) for shard, had in elsewhere.items()), None)

    def _opening(self, shard: Shard, **fields: Any) -> Call:
        return self.states[shard.index].opening(self.addresses[shard.index], **fields)
