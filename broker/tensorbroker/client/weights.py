"""The handle of some weights."""

from collections.abc import Iterable
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.handle import Handle
from tensorbroker.client.modules import as_tree
from tensorbroker.client.options import deadline_of
from tensorbroker.client.subscriber import Subscriber
from tensorbroker.protocol.outbox import Call
from tensorbroker.protocol.settings import integer


class Weights(Handle):
    """Versions of a model, from a learner to any number of subscribers. Made by `client.weights`."""

    _kind = "weights"

    def publish(
        self, source: Any, *, version: int | None = None, meta: Any = None, timeout: float | None = None
    ) -> int:
        """Publishes a copy of a module, a tree, or a dict of them, as one version, and returns its number.

        Versions count on from the broker's newest, unless one is given. `meta` is any tree to go with it.
        """
        channel, deadline = self._connection.channel, deadline_of(timeout)
        header = self._header("publish", version=None if version is None else integer("version", version))
        values = [channel.encode(as_tree(source), deadline, tie=True), channel.encode(meta, deadline)]
        call, feeds, name = Call(header, values, deadline), channel.link.feeds, self.name
        call.on_done = lambda call: feeds.learn(name, call)  # so that this client's own subscribers know at once
        del values
        return int(channel.run(call).result["stamp"][1])

    def subscribe(self, *, only: Iterable[str] | None = None, push: bool | None = None) -> Subscriber:
        """Follows the newest version.

        only: the top-level keys to take.
        push: whether versions are sent as they are published, or fetched when they are asked for. None pushes
            small models, for as long as the subscriber keeps up.
        """
        if push not in (None, True, False):
            raise Invalid(f"push must be True, False or None, not {quote(push)}")
        keys = None if only is None else (only,) if isinstance(only, str) else tuple(only)
        if keys == ():
            raise Invalid("only= names no key")
        return Subscriber(self._connection, self.name, keys, push)
