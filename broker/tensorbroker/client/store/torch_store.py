"""A store as a `torch.distributed.Store`, with the behaviour of `TCPStore`.

A value is kept as bytes, and a counter as an integer, which the broker adds to by itself and which reads as its digits.

Gloo's addresses are the one exception. Every process group sets the same keys, and a broker outlives them, so a rank
would dial the address that its peer had in the group before. Each rank therefore counts the rounds in which it has set
its address, and sets and reads addresses under the number of that round.
"""

import contextlib
import re
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from tensorbroker._errors import Error, Invalid, Timeout, Unavailable, a_type, quote

# A process group holds only the C++ half of its store, and calls into nothing once the Python half is collected.
# Nothing tells us when it lets go, so every store lives as long as the process.
_alive: list["TorchStore"] = []

_GLOO_ADDRESS = re.compile(r"(?P<group>.*//(?:cpu|cuda)//\d+/)\d+")  # It ends in the rank.


class TorchStore(dist.Store):  # type: ignore[name-defined, misc]
    """Any thread may use it. `store` is a `tb.Store`, whose module imports this one."""

    timeout: timedelta

    def __init__(self, store: Any) -> None:
        super().__init__()
        self._store = store
        self._rounds: dict[str, tuple[str, int]] = {}  # For each Gloo group, this has our own key and its round.
        _alive.append(self)

    def set(self, key: str, value: str | bytes) -> None:
        if address := _GLOO_ADDRESS.fullmatch(key):
            self._rounds[address["group"]] = key, self.add(f"{key} rounds", 1)
        self.multi_set([key], [value])

    def multi_set(self, keys: list[str], values: list[str | bytes]) -> None:
        with _torch_errors():
            if len(keys) != len(values):
                raise Invalid(f"there are {len(keys):,} keys, but {len(values):,} values")
            self._store.set_many(dict(zip(map(self._name, keys), map(_as_bytes, keys, values), strict=True)))

    def get(self, key: str) -> bytes:
        return self.multi_get([key])[0]

    def multi_get(self, keys: list[str]) -> list[bytes]:
        with _torch_errors():
            return list(map(_as_bytes, keys, self._await(keys, self.timeout)))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        with _torch_errors():
            self._await(keys, self.timeout if timeout is None else timeout)

    def check(self, keys: list[str]) -> bool:
        with _torch_errors():
            return all(self._name(key) in self._store for key in keys)

    def add(self, key: str, value: int) -> int:
        with _torch_errors():
            with contextlib.suppress(Invalid):  # The key may hold digits that were set.
                return int(self._store.add(key, value))
            while True:
                held = self._store.get(key)
                try:
                    total = value + (0 if held is None else int(_as_bytes(key, held)))
                except ValueError:
                    raise Invalid(f"key {quote(key)} holds {quote(held)}, which is not an integer") from None
                if self._store.compare_set(key, held, total):
                    return total

    def append(self, key: str, value: str | bytes) -> None:
        with _torch_errors():
            while True:
                held = self._store.get(key)
                if self._store.compare_set(
                    key, held, _as_bytes(key, b"" if held is None else held) + _as_bytes(key, value)
                ):
                    return

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        """Returns what the key then holds, or the expected value if the key stays absent. "" expects an absent key."""
        with _torch_errors():
            expected, desired = _as_bytes(key, expected_value), _as_bytes(key, desired_value)
            while True:
                held = self._store.get(key)
                if (current := b"" if held is None else _as_bytes(key, held)) != expected:
                    return expected if held is None else current
                if self._store.compare_set(key, held, desired):
                    return desired

    def delete_key(self, key: str) -> bool:
        with _torch_errors(), contextlib.suppress(KeyError):
            del self._store[key]
            return True
        return False

    def num_keys(self) -> int:
        with _torch_errors():
            return len(self._store)

    def list_keys(self) -> list[str]:
        with _torch_errors():
            return list(self._store)

    deleteKey, getNumKeys = delete_key, num_keys  # C++ callers, such as PrefixStore, look for these names.

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> "TorchStore":
        return _restore(self._store, self.timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._store, self.timeout)

    def _await(self, keys: list[str], timeout: timedelta) -> list[Any]:
        """To torch, a timeout of zero is none."""
        seconds, began, values = timeout.total_seconds(), time.monotonic(), []
        for key in keys:
            try:
                left = max(began + seconds - time.monotonic(), 0) if seconds else None
                values.append(self._store.wait(self._name(key), timeout=left))
            except KeyboardInterrupt:
                self._leave_round(key)
                raise
            except Timeout:
                message = f"wait timeout after {seconds * 1000:.0f}ms: nobody has set {quote(self._name(key))}"
                if self._leave_round(key):
                    message += "; if every rank has started, delete() the store, which an earlier run has upset"
                raise Timeout(message) from None
        return values

    def _name(self, key: str) -> str:
        """The key in the broker."""
        joined = (address := _GLOO_ADDRESS.fullmatch(key)) and self._rounds.get(address["group"])
        return f"{key} round {joined[1]}" if joined else key

    def _leave_round(self, awaited: str) -> bool:
        """Takes this rank out of a group that has not formed, if the key is of one, so that it can be tried again."""
        if not (joined := (address := _GLOO_ADDRESS.fullmatch(awaited)) and self._rounds.pop(address["group"], None)):
            return False
        key, number = joined
        self.delete_key(f"{key} round {number}")
        self._store.compare_set(f"{key} rounds", number, number - 1)
        return True


def _restore(store: Any, timeout: timedelta) -> TorchStore:
    copy = TorchStore(store)
    copy.set_timeout(timeout)
    return copy


def _as_bytes(key: str, value: object) -> bytes:
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, str) or type(value) is int:
        return str(value).encode()
    raise Invalid(f"the value of key {quote(key)} is {a_type(value)}, but torch's stores hold strings and bytes")


@contextlib.contextmanager
def _torch_errors() -> Iterator[None]:
    """Callers in torch catch only torch's errors."""
    try:
        yield
    except Error as error:
        raise (dist.DistNetworkError if isinstance(error, Unavailable) else dist.DistStoreError)(str(error)) from error
