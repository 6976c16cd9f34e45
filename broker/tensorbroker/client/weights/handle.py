"""The handle of some weights."""

from collections.abc import Iterable
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.handle import Handle
from tensorbroker.client.options import deadline_of
from tensorbroker.client.weights.gathering import Gathering
from tensorbroker.client.weights.ranks import ranks_of
from tensorbroker.client.weights.state import WeightsState
from tensorbroker.client.weights.state_dict import as_tree
from tensorbroker.client.weights.subscriber import Subscriber
from tensorbroker.protocol import integer
from tensorbroker.wire import Value, casting, codec


class Weights(Handle):
    """Versions of a model, from a learner to any number of subscribers. Made by `client.weights`."""

    _kind = "weights"

    def publish(
        self,
        source: Any,
        *,
        version: int | None = None,
        meta: Any = None,
        cast: Any = None,
        delta: bool = False,
        timeout: float | None = None,
    ) -> int:
        """Publishes a copy of a module, a tree, or a dict of them, as one version, and returns its number.

        Versions count on from the broker's newest, unless one is given. `meta` is any tree to go with it. `cast` is
        a dtype, such as "bfloat16", in which wider floats travel. With `delta`, only what has changed since the last
        version crosses the network. A large version is sent in the background.

        With DTensors, as under FSDP2, every rank of their mesh must make this call.
        """
        connection, deadline = self._connector.connection, deadline_of(timeout)
        uploader = connection.resource(WeightsState, self.name).uploader

        def prepare() -> str | None:
            if version is not None:
                integer("version", version)
            uploader.raise_failure()
            return None if cast is None else casting.choose(cast)

        def send(values: list[Value]) -> int:
            values.append(connection.encode(meta, deadline))
            return uploader.publish(values, None if version is None else int(version), bool(delta), deadline)

        if (ranks := ranks_of(source)) is None:
            dtype = prepare()
            flat = codec.Flat(as_tree(source), connection.connected(deadline), tie=True, cast=dtype)
            buffers = uploader.buffers if delta else None
            return send([connection.snapshot(flat.data, flat.layout.size, flat.arrays, buffers)])
        gathering = Gathering(as_tree(source))
        gathering.run(ranks, connection, ranks.each(prepare)[0], deadline)
        return int(ranks.first(lambda: send([gathering.value])))

    def flush(self, *, timeout: float | None = None) -> None:
        """Waits until the broker has the newest version that this client published."""
        connection = self._connector.connection
        connection.flush(connection.resource(WeightsState, self.name).uploader, deadline_of(timeout))

    def subscribe(self, *, only: Iterable[str] | None = None, push: bool | None = None) -> Subscriber:
        """Follows the newest version.

        only: the top-level keys to be sent.
        push: whether versions are sent as they are published, or fetched when they are asked for. None pushes
            small models, for as long as the subscriber keeps up.
        """
        if push not in (None, True, False):
            raise Invalid(f"push must be True, False or None, not {quote(push)}")
        keys = None if only is None else (only,) if isinstance(only, str) else tuple(only)
        if keys == ():
            raise Invalid("only= names no key")
        if not all(isinstance(key, str) for key in keys or ()):
            raise Invalid(f"only= takes the names of top-level keys, as strings, not {quote(keys)}")
        return Subscriber(self._connector, self.name, keys, push)
