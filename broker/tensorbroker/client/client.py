"""`tb.connect`, and the client that it returns."""

import contextlib
import functools
import os
import secrets
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, Self

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.client.lifecycle import Connector
from tensorbroker.client.options import Options, deadline_of, seconds
from tensorbroker.client.queue.handle import Queue
from tensorbroker.client.replay.backend import SingleBroker
from tensorbroker.client.replay.handle import Replay
from tensorbroker.client.shards.backend import Shards
from tensorbroker.client.store.handle import Store
from tensorbroker.client.weights.handle import Weights
from tensorbroker.net.address import DEFAULT, Address
from tensorbroker.net.keys import ClientKey
from tensorbroker.protocol import integer, text
from tensorbroker.protocol.settings import MOST_SHARDS, checked
from tensorbroker.wire import Limits
from tensorbroker.wire.inference import infer


class Client:
    """A connection to one namespace of a broker, or of several that share its replay tables, made by `tb.connect`.

    Opening is idempotent and lazy. A setting left at None is not compared with the broker's, and takes its default
    in a table or queue that this call creates.
    """

    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    def replay(
        self,
        name: str,
        *,
        capacity: int | None = None,
        max_bytes: int | None = None,
        like: Any = None,
        alpha: float | None = None,
        min_size: int | None = None,
        samples_per_insert: float | None = None,
        slack: float | None = None,
        frames: Mapping[str, int] | None = None,
        compress: bool | None = None,
        length: int | None = None,
        stride: int | None = None,
        pad: bool | None = None,
        seed: int | None = None,
        ragged: Collection[str] | None = None,
    ) -> Replay:
        """A replay table. `capacity` or `max_bytes` creates it; the name alone attaches.

        By default it samples uniformly (`alpha=0`), from its first item (`min_size=1`), with no rate limit.
        `frames` names the image fields, each with how many trailing dimensions make one frame: every distinct frame
        is then sent and stored once, LZ4-compressed unless `compress=False`.

        With `length`, it takes steps from `stream()`, and serves windows of so many: one from every `stride`-th step of
        an episode, and with `pad` also those that its end cuts short. `ragged` names the fields whose first dimension
        varies. With a `seed`, the same calls draw the same items.
        """
        ragged = checked("replay", {"ragged": ragged}).get("ragged")
        passed = _settings_among(locals())
        schema = None if like is None else infer(like, Limits(), axes=0, ragged_names=ragged or (), like=True)
        return Replay(self._connector, name, passed, schema, Shards if self._connector.others else SingleBroker)

    def queue(
        self,
        name: str,
        *,
        capacity: int | None = None,
        max_bytes: int | None = None,
        on_full: Literal["block", "drop_oldest"] | None = None,
        weights: str | None = None,
        max_lag: int | None = None,
        max_deliveries: int | None = None,
    ) -> Queue:
        """A queue. `capacity` or `max_bytes` creates it; the name alone attaches.

        By default a full queue blocks its producers, and an item is dropped after 5 deliveries.
        """
        return Queue(self._connector, name, _settings_among(locals()))

    def store(self, name: str = "default") -> Store:
        """A mapping of strings to trees."""
        return Store(self._connector, name)

    def weights(self, name: str) -> Weights:
        """Versioned weights, to publish or to subscribe to."""
        return Weights(self._connector, name)

    def stats(
        self, *, namespace: str | None = None, offset: int = 0, limit: int = 100, timeout: float | None = None
    ) -> dict[str, Any]:
        """The broker's figures, or with shards the first one's: the same dict as `GET /stats`.

        `namespace` keeps one namespace and its clients. `offset` and `limit` choose a page of the clients.
        """
        page = {"offset": integer("offset", offset, least=0), "limit": integer("limit", limit, least=0)}
        namespace = None if namespace is None else text("namespace", namespace)
        connection, deadline = self._connector.connection, deadline_of(timeout)
        connection.catch_up(deadline)
        call = connection.call({"op": "broker.stats", "namespace": namespace, **page}, (), deadline)
        return dict(call.result["stats"])

    def finish(self, *, timeout: float | None = None) -> None:
        """Ends the namespace's run: producers get `Finished`, queues drain, and iterators stop."""
        self._connector.brokers.finish(deadline_of(timeout))

    def reset(self, *, timeout: float | None = None) -> None:
        """Empties the namespace, and starts a new run in it."""
        self._connector.brokers.remove(None, "", deadline_of(timeout))

    def close(self, *, timeout: float | None = None) -> None:
        """Flushes, then frees the thread and the sockets. Results stay valid. Closing twice is harmless."""
        self._connector.close(None if timeout is None else seconds(timeout), hurried=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None = None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            with contextlib.suppress(Error):  # The error that ended the block matters more.
                self._connector.close(None, hurried=issubclass(kind, KeyboardInterrupt | Error), cause=error)

    def __repr__(self) -> str:
        addresses = ",".join(each.options.address.url() for each in (self._connector, *self._connector.others))
        return f"<tensorbroker.Client {addresses} namespace {quote(self._connector.options.namespace)}>"


def connect(
    address: str | Sequence[str] | None = None,
    *,
    namespace: str | None = None,
    name: str | None = None,
    key: str | os.PathLike[str] | None = None,
    timeout: float | None = 60.0,
    shm: bool = True,
    numpy: bool = False,
) -> Client:
    """Connects to a broker, which need not be running yet.

    address: "tcp://host:port" or "host:port"; else $TENSORBROKER_ADDRESS; else 127.0.0.1:5555. Several, as a list or
        joined by commas, share each replay table, and the first holds all else.
    namespace: one for each experiment; else $TENSORBROKER_NAMESPACE; else "default".
    name: this client, as the stats show it.
    key: the path of a client.key, for a broker with keys; else $TENSORBROKER_KEY.
    timeout: how long the broker may be unreachable before calls raise `Unavailable`.
    shm: whether large values may use shared memory on the broker's host.
    numpy: whether tensors come back as NumPy arrays.
    """
    if (monkey := sys.modules.get("gevent.monkey")) and any(map(monkey.is_module_patched, ("threading", "queue"))):
        raise Invalid(
            "gevent has patched threading or queue, and a client needs real threads for its sockets; "
            "use monkey.patch_all(thread=False, queue=False)"
        )
    if address is None:
        address = os.environ.get("TENSORBROKER_ADDRESS") or DEFAULT
    if namespace is None:
        namespace = os.environ.get("TENSORBROKER_NAMESPACE") or "default"
    if key is None:
        key = os.environ.get("TENSORBROKER_KEY") or None
    addresses = _addresses(address)
    options = functools.partial(
        Options,
        namespace=text("namespace", namespace),
        name=None if name is None else text("name", name),
        key=None if key is None else ClientKey.read(key),
        timeout=seconds(timeout),
        shm=shm,
        numpy=numpy,
    )
    first, *others = (
        options(secrets.token_hex(8), address, shard=(index, len(addresses)) if addresses[1:] else None)
        for index, address in enumerate(addresses)
    )
    connector = Connector(first, list(map(Connector, others)))
    _ = connector.brokers  # This starts to connect.
    return Client(connector)


def _settings_among(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in ("self", "name")}


def _addresses(given: object) -> list[Address]:
    listed = given.split(",") if isinstance(given, str) else given if isinstance(given, list | tuple) else [given]
    if not 1 <= len(listed) <= MOST_SHARDS:
        raise Invalid(f"a client takes 1 to {MOST_SHARDS} addresses, not {len(listed):,}")
    addresses = [Address.parse(each).reachable() for each in listed]
    if twice := [each for each in addresses if addresses.count(each) > 1]:
        raise Invalid(f"the address {twice[0].url()} is listed twice, but each shard must be a broker of its own")
    return addresses
