"""Opens a table on every shard. The first that is up settles its settings and fields, and the rest are given those."""

import functools
import time
from collections.abc import Sequence
from typing import Any

from tensorbroker._errors import Unavailable
from tensorbroker.client.registry import settings_in
from tensorbroker.client.shards.cluster import Cluster, Shard, raise_any
from tensorbroker.protocol.client_session import Call
from tensorbroker.protocol.settings import Settings
from tensorbroker.wire import header
from tensorbroker.wire.header import Header

_LOOK_AROUND = 2.0  # seconds without the table on the first shard; a deletion reaches the others well within them


class Opener:
    def __init__(self, cluster: Cluster, addresses: Sequence[Header]) -> None:
        self.name: str = addresses[0]["name"]
        self._cluster, self._addresses, self._key = cluster, addresses, ("replay", self.name)
        self._holders: list[Shard] = []

    def header(self, shard: Shard, verb: str, **fields: Any) -> Header:
        return {"op": f"replay.{verb}", **self._addresses[shard.index], **fields}

    def attach(self, deadline: float | None) -> Settings:
        """The table's settings. It asks only the first time, and after a shard has said that the table is gone."""
        known = [shard.io.registry.known.get(self._key) for shard in self._holders]
        return (known and all(known) and known[0]) or self.open(deadline)

    def open(self, deadline: float | None, **fields: Any) -> Settings:
        found = None
        while found is None:
            found = self._find(self._cluster.await_live(deadline)[0], deadline, fields)
        source, settings = found
        wanted = {shard: settings | {"shard": shard.io.options.shard} for shard in self._cluster.shards}
        del wanted[source]
        calls = {shard: self._call(shard, settings=header.dumps(wanted[shard])) for shard in wanted if shard.is_up()}
        answers = self._cluster.ask(calls, deadline)
        raise_any(answers.values())
        for shard in wanted.keys() - answers.keys():
            shard.io.post(functools.partial(self._create_later, shard, wanted[shard]))
        self._holders = [source, *answers]
        return settings

    def _find(self, first: Shard, deadline: float | None, fields: Header) -> tuple[Shard, Settings] | None:
        """Waits for the creator. None if the shard goes down first."""
        call, elsewhere, due = self._call(first, **fields), {}, time.monotonic() + _LOOK_AROUND
        call.deadline = deadline

        def step(seconds: float) -> bool:
            nonlocal due
            if not call.wait(seconds) and time.monotonic() >= due:  # it may have lost the table in a restart
                others = {shard: self._call(shard, timeout=0) for shard in self._cluster.live() if shard is not first}
                elsewhere.update({shard: had for shard, had in self._cluster.ask(others).items() if not had.error})
                due = time.monotonic() + _LOOK_AROUND
            return call.done or bool(elsewhere) or not first.is_up()

        try:
            first.io.post(call)
            first.connection.wait(step, lambda: call, None)
            if call.done and not isinstance(call.error, Unavailable):
                raise_any([call])
                return first, settings_in(call)
        finally:
            if not call.done:
                first.connection.abandon(call)
        return next(((shard, settings_in(had)) for shard, had in elsewhere.items()), None)

    def _call(self, shard: Shard, **fields: Any) -> Call:
        call = Call(self.header(shard, "open", **fields))
        call.on_done = functools.partial(shard.io.registry.learn, self._key)
        return call

    def _create_later(self, shard: Shard, settings: Settings) -> None:
        shard.io.registry.create(self._key, settings, shard.io.session.online)
