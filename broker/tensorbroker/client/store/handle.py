"""The handle of a store. Its atomic operations read a value with its revision, and write only if that still stands."""

import contextlib
import math
import numbers
from collections.abc import ItemsView, Iterable, Iterator, Mapping, MutableMapping, ValuesView
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, LimitExceeded, Timeout, quote
from tensorbroker.client.handle import Handle
from tensorbroker.client.options import deadline_of, is_long_past
from tensorbroker.protocol import ABSENT, Call, listing
from tensorbroker.wire import Value, codec, leaves
from tensorbroker.wire.dtypes import describe
from tensorbroker.wire.layout import parse
from tensorbroker.wire.numbers import fit
from tensorbroker.wire.refusals import unsendable
from tensorbroker.wire.tree import as_sendable

_RAISE: Any = object()
_SET = -1  # This stands for the revision of a key of which the client knows only that it is set.

_Entry = tuple[Any, int]  # A tree and its revision.


class Store(Handle, MutableMapping[str, Any]):
    """A mapping of strings to trees that all clients share. Made by `client.store`.

    Reads return copies, and writes return once the broker has acknowledged them.
    """

    _kind = "store"

    def __getitem__(self, key: str) -> Any:
        return self._read([key], None)[0][0]

    def __setitem__(self, key: str, value: Any) -> None:
        self._write({key: value}, None)

    def __delitem__(self, key: str) -> None:
        if not (isinstance(key, str) and self._call("remove", None, key=key).result["applied"]):
            raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._has(key, None)

    def __iter__(self) -> Iterator[str]:
        if not self._connector.connection.supports("store.list", None):
            return iter(list[str](self._call("keys", None).result["keys"]))
        return iter(listing.keys_in(self._call("list", None).received))

    def __len__(self) -> int:
        return int(self._call("len", None).result["len"])

    def wait(self, key: str, *, timeout: float | None = None) -> Any:
        """The value, once it is set."""
        return self._read([_key(key)], deadline_of(timeout), wait=True)[0][0]

    def get_many(self, keys: Iterable[str], *, timeout: float | None = None) -> dict[str, Any]:
        """The values of these keys, as of one moment. Raises KeyError if any is absent."""
        if isinstance(keys, str):
            raise Invalid(f"get_many takes several keys, not the string {quote(keys)}")
        wanted = list(dict.fromkeys(keys))
        return {key: tree for key, (tree, _) in zip(wanted, self._read(wanted, deadline_of(timeout)), strict=True)}

    def set_many(self, mapping: Mapping[str, Any], *, timeout: float | None = None) -> None:
        """Sets all these keys at once, or none."""
        self._write(dict(mapping), deadline_of(timeout))

    def add(self, key: str, amount: Any = 1, *, timeout: float | None = None) -> Any:
        """Adds a number or an array to a key atomically, and returns the sum. An absent key starts at 0."""
        deadline = deadline_of(timeout)
        amount = amount.item() if isinstance(amount, np.generic) else as_sendable(amount, ())
        if not _is_summable(amount):
            raise Invalid(f"the amount must be a number, an array or a tensor, not {quote(amount)}")
        if leaves.is_tensor(amount) and not leaves.is_dense(amount):
            raise unsendable(amount)
        if _fits_a_header(amount):
            connection = self._connector.connection
            result = connection.call(self._header("add", key=_key(key), amount=amount), (), deadline).result
            if result.get("sum"):
                return connection.decode(Value(result["sum"], 0, ()))
        while True:
            current, revision = self._entry(key, deadline, default=0)
            total = _sum(key, current, amount)
            if self._write({key: total}, deadline, revision):
                return total
            _require_time(key, deadline)

    def compare_set(self, key: str, expected: Any, value: Any, *, timeout: float | None = None) -> bool:
        """Sets a key if it holds `expected`, and says whether it did. None also stands for an absent key."""
        deadline = deadline_of(timeout)
        while True:
            current, revision = self._entry(key, deadline, default=None)
            if not codec.same(current, expected):
                return False
            if self._write({key: value}, deadline, revision):
                return True
            _require_time(key, deadline)

    def shared(self, key: str, *, like: Any = None, timeout: float | None = None) -> Any:
        """One live buffer for every process on the broker's host, with no locking.

        The first call with `like` creates it, filled with zeros. Without `like`, a call waits for that one.
        """
        connection, deadline = self._connector.connection, deadline_of(timeout)
        limits = connection.connected(deadline)
        wanted = None if like is None else codec.Flat(like, limits, named=False)
        if wanted and (not wanted.arrays or any(leaf.kind not in ("numpy", "torch") for leaf in wanted.layout.leaves)):
            raise Invalid("like must be an array, a tensor, or a tree of them")
        absent = not self._has(_key(key), deadline)
        if not connection.maps_segments or connection.status.relayed:
            connection.call({"op": "broker.lease", "size": 1}, (), deadline)  # A read-only key is told so here.
            raise Invalid("store.shared needs shared memory: the broker's own host, no relay, and no shm=False")
        if wanted and absent:
            value = connection.borrow(max(wanted.layout.size, 1))
            if value is None:
                raise LimitExceeded(f"shared memory has no room for {wanted.layout.size:,} bytes")
            value.frames[0][:] = 0
            value.layout, value.size = wanted.data, wanted.layout.size
            self._call("share", deadline, [value], key=key)
        call = Call(self._header("get", keys=[key], wait=True), deadline=deadline)
        call.private = False
        (value,) = connection.run(call).received
        if not (call.result["live"][0] and value.segment):
            raise Invalid(f"key {quote(key)} holds an ordinary value, not a shared buffer; delete it first")
        if wanted is None:
            return connection.decode(value)
        has, asked = (", ".join(map(str, layout.leaves)) for layout in (parse(value.layout, limits), wanted.layout))
        if has != asked:
            raise Invalid(f"the shared buffer {quote(key)} is {has}, but like is {asked}")
        if parse(value.layout, limits).tree != wanted.layout.tree:
            raise Invalid(
                f"the shared buffer {quote(key)} is {has}, as like is, but in other branches or under other keys"
            )
        layout = wanted.layout
        return layout.build(list(map(codec.as_sent, layout.leaves, codec.arrays_of(value, layout))), wanted.names)

    def as_torch_store(self) -> Any:
        """These keys as a `torch.distributed.Store`, for `init_process_group`. It lives as long as the process."""
        from tensorbroker.client.store.torch_store import TorchStore  # It imports torch.

        return TorchStore(self)

    def pop(self, key: str, default: Any = _RAISE) -> Any:
        """Atomic: of several clients that pop one value, one gets it."""
        while True:
            current, revision = self._entry(key, None, default)
            if current is _RAISE:
                raise KeyError(key)
            if revision == ABSENT or self._call("remove", None, key=key, revision=revision).result["applied"]:
                return current

    def popitem(self) -> tuple[str, Any]:
        while keys := list(self):
            with contextlib.suppress(KeyError):
                return keys[-1], self.pop(keys[-1])
        raise KeyError("the store is empty")

    def setdefault(self, key: str, default: Any = None) -> Any:
        """Atomic: of several clients that offer a default, all get the same one."""
        while True:
            current, revision = self._entry(key, None, default)
            if revision != ABSENT or self._write({key: default}, None, ABSENT):
                return current

    def update(self, other: Any = (), /, **more: Any) -> None:
        self.set_many(dict(other, **more))

    def clear(self) -> None:
        self._call("remove", None)

    def items(self) -> ItemsView[str, Any]:
        """The items as of one moment."""
        return self._everything().items()

    def values(self) -> ValuesView[Any]:
        return self._everything().values()

    def _has(self, key: str, deadline: float | None) -> bool:
        connection = self._connector.connection
        cache = connection.read_cache
        if cache and (reads := cache.find(self.name, (key,))):
            connection.send_lingering()
            return reads[0].revision != ABSENT
        result = self._call("keys", deadline, key=key, cache=bool(cache)).result
        if cache and result.get("marks"):
            cache.add(
                self.name, key, result["marks"][0], _SET if result["keys"] else ABSENT, None, connection.status.limits
            )
        return bool(result["keys"])

    def _everything(self) -> dict[str, Any]:
        connection = self._connector.connection
        if connection.supports("store.list", None):
            entries = listing.entries_in(self._call("list", None, entries=True).received)
            return {key: connection.decode(value) for key, value in entries}
        while True:
            with contextlib.suppress(KeyError):  # A key was deleted between the two round trips.
                return self.get_many(self)

    def _read(self, keys: list[str], deadline: float | None, *, wait: bool = False) -> list[_Entry]:
        for key in keys:
            if not isinstance(key, str):
                raise KeyError(key)
        connection = self._connector.connection
        cache = connection.read_cache
        if cache and (reads := cache.find(self.name, keys)):
            connection.send_lingering()
            entries = []
            for key, (_, _, revision, layout, data) in zip(keys, reads, strict=True):
                if layout is not None:
                    entries.append((codec.decode_whole(bytearray(data), layout, connection.revive), revision))
                elif revision == ABSENT and not wait:
                    raise KeyError(key)
                else:
                    break
            else:
                return entries
        header = {"op": "store.get", "name": self.name, "keys": keys, "wait": wait, "cache": bool(cache)}
        call = connection.run(Call(header, (), deadline))
        result, limits = call.result, connection.status.limits
        marks = result.get("marks")
        if "missing" in result:
            if cache and marks:
                cache.add(self.name, result["missing"], marks[0], ABSENT, None, limits)
            raise KeyError(result["missing"])
        entries = []
        for index, (value, revision, live) in enumerate(
            zip(call.received, result["revisions"], result["live"], strict=True)
        ):
            if cache and marks and not live:
                cache.add(self.name, keys[index], marks[index], revision, value, limits)
            entries.append((codec.decode(codec.copied(value) if live else value, limits, connection.revive), revision))
        return entries

    def _entry(self, key: str, deadline: float | None, default: Any) -> _Entry:
        try:
            return self._read([key], deadline)[0]
        except KeyError:
            return default, ABSENT

    def _write(self, trees: dict[str, Any], deadline: float | None, revision: int | None = None) -> bool:
        connection = self._connector.connection
        header = {"op": "store.set", "name": self.name, "keys": _keys(trees), "revision": revision}
        values = connection.encode_each(trees.values(), deadline)
        return bool(connection.run(Call(header, values, deadline)).result["applied"])


def _key(key: object) -> str:
    if not isinstance(key, str):
        raise Invalid(f"a store's keys are strings, not {quote(key)}")
    return key


def _keys(keys: Iterable[Any]) -> list[str]:
    listed = list(keys)
    return listed if {str}.issuperset(map(type, listed)) else list(map(_key, listed))


def _require_time(key: str, deadline: float | None) -> None:
    if is_long_past(deadline):
        raise Timeout(f"other clients changed key {quote(key)} each time that this one tried")


def _fits_a_header(amount: object) -> bool:
    return (type(amount) is float and not math.isnan(amount)) or (type(amount) is int and abs(amount) < 1 << 63)


def _is_summable(thing: object) -> bool:
    return leaves.is_array(thing) or (isinstance(thing, numbers.Number) and not isinstance(thing, bool))


def _sum(key: str, current: Any, amount: Any) -> Any:
    if not _is_summable(current):
        raise Invalid(f"key {quote(key)} holds {quote(current)}, which is not a number or an array")
    if leaves.is_array(current) and leaves.is_array(amount):
        (kind, has, one), (_, given, other) = leaves.dissect(current), leaves.dissect(amount)
        misfit = (
            f"key {quote(key)} holds {describe(has)} {one.shape}, but the amount is {describe(given)} {other.shape}"
        )
        if one.shape != other.shape:
            raise Invalid(misfit)
        try:
            amount = leaves.revive(kind, has, fit(other, given, has).copy())
        except Invalid as error:
            raise Invalid(f"{misfit}, and {error}") from None
    try:
        total = current + (amount.detach() if leaves.is_tensor(amount) else amount)
    except (OverflowError, TypeError, RuntimeError) as error:
        raise Invalid(f"cannot add {quote(amount)} to key {quote(key)}: {error}") from None
    if leaves.is_array(current) and total.dtype != current.dtype:
        raise Invalid(f"key {quote(key)} holds {current.dtype}, and adding {quote(amount)} would make it {total.dtype}")
    return total
