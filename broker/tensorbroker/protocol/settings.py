"""The settings of tables and queues. Clients check them early and the broker checks them again, with this code."""

import math
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import Array, header

Settings = dict[str, Any]
Check = Callable[[str, Any], Any]

Place = tuple[int, int]  # A broker's index in a client's list of shards, and the length of that list.

SHARD_SHIFT = 57  # An item's id holds the index of its shard from this bit up.

MOST_SHARDS = 1 << (63 - SHARD_SHIFT)


def integer(name: str, value: Any, least: int = 1) -> int:
    if type(value) is int and least <= value < 1 << 62:  # This is quicker than asking an abstract class.
        return value
    whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or not least <= value < 1 << 62:
        raise Invalid(f"{name} must be a whole number, at least {least}, not {quote(value)}")
    return int(value)


def number(name: str, value: Any) -> float:
    if type(value) is float and 0 <= value < math.inf:
        return value
    try:
        if not isinstance(value, bool) and isinstance(value, numbers.Real) and 0 <= float(value) < math.inf:
            return float(value)
    except OverflowError:
        pass
    raise Invalid(f"{name} must be a finite number, at least 0, not {quote(value)}")


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise Invalid(f"{name} must be a string, and not empty, not {quote(value)}")
    if not value.isascii():
        header.dumps(value)  # This refuses what is not Unicode.
    return value


def are_plainly_sound(priorities: bytes) -> bool:
    """A quick test of float64s: one is finite and not negative if its last byte, which begins its exponent, is low."""
    return (last := priorities[7::8]).isascii() and 0x7F not in last


def check_priorities(priorities: Array) -> float:
    """The highest of some float64 priorities, all of which are finite and not negative."""
    if len(priorities) <= 16 and min(few := priorities.tolist()) >= 0 and sum(few) < math.inf:
        return float(max(few))  # NumPy would be slower, and would drop the GIL too briefly for the I/O thread.
    # As unsigned integers, negative floats and NaNs rank above infinity: so one quick pass finds any of them.
    highest = float(priorities[priorities.view(np.uint64).argmax()])
    if 0 < highest < math.inf:
        return highest
    highest = float(priorities.max())
    if not (priorities.min() >= 0 and highest < math.inf):
        index = int(np.argmin(np.isfinite(priorities) & (priorities >= 0)))
        raise Invalid(f"priorities must be finite and not negative, but priorities[{index}] is {priorities[index]}")
    return highest


def check_step_priorities(priorities: Array) -> float:
    """The same for the steps of a table with a `length`, where NaN stands for none."""
    return check_priorities(np.where(np.isnan(priorities), 0.0, priorities))


def require_prioritized(name: str, settings: Settings) -> None:
    if not settings["alpha"]:
        raise Invalid(
            f"replay {quote(name)} samples uniformly (alpha=0) and takes no priorities; create it with alpha=0.6, say"
        )


def place(name: str, value: Any) -> Place:
    match value:
        case [int(index), int(count)] if 0 <= index < count and 1 < count <= MOST_SHARDS:
            return int(index), int(count)
    raise Invalid(f"{name} must be an index and a count of 2 to {MOST_SHARDS} shards, not {quote(value)}")


def describe_place(where: Place | None) -> str:
    return "the only one" if where is None else f"shard {where[0] + 1} of {where[1]}"


def misplaced(what: str, has: Place | None, asked: Place | None) -> str:
    return (
        f"this broker is {describe_place(has)} for {what}, but this client lists it as {describe_place(asked)}; "
        "every client must list the same shards, each once and in the same order"
    )


def share_of(settings: Settings) -> Settings:
    """A table's settings, with the totals cut down to what falls to this shard."""
    if settings["shard"] is None:
        return settings
    index, count = settings["shard"]
    totals = {name: settings[name] for name in ("capacity", "max_bytes", "min_size") if settings[name] is not None}
    shares = {name: (total + count - 1 - index) // count for name, total in totals.items()}
    return settings | shares | {"slack": settings["slack"] and settings["slack"] / count}


def _ratio(name: str, value: Any) -> float:
    if number(name, value) == 0:
        raise Invalid(f"{name}=0 would never let the learner sample; use None for no rate limit")
    return float(value)


def _on_full(name: str, value: Any) -> str:
    if value not in ("block", "drop_oldest"):
        raise Invalid(f"{name} must be 'block' or 'drop_oldest', not {quote(value)}")
    return str(value)


def _frames(name: str, value: Any) -> dict[str, int] | None:
    if not isinstance(value, Mapping) or not all(isinstance(field, str) for field in value):
        raise Invalid(f"{name} must map fields to their frames' dimensions, like {{'obs': 2}}, not {quote(value)}")
    return {field: integer(f"{name}[{quote(field)}]", value[field]) for field in sorted(value)} or None


def _names(name: str, value: Any) -> list[str] | None:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(field, str) for field in names):
        raise Invalid(f"{name} must list the names of fields, like ['tokens'], not {quote(value)}")
    return sorted(set(names)) or None


def _seed(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 0 <= int(value) < 1 << 64:
        raise Invalid(f"{name} must be a whole number from 0 to 2**64 - 1, not {quote(value)}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Invalid(f"{name} must be True or False, not {quote(value)}")
    return bool(value)


def _schema(name: str, value: Any) -> bytes:
    if not isinstance(value, bytes):
        raise Invalid(f"{name} must be a schema, not {quote(value)}")
    return value


_KNOWN: dict[str, dict[str, tuple[Check, Any]]] = {  # Each setting has a check and a default.
    "replay": {
        "capacity": (integer, None),
        "max_bytes": (integer, None),
        "like": (_schema, None),
        "alpha": (number, 0.0),
        "min_size": (integer, 1),
        "samples_per_insert": (_ratio, None),
        "slack": (number, None),
        "frames": (_frames, None),
        "compress": (flag, True),
        "shard": (place, None),
        "length": (integer, None),
        "stride": (integer, 1),
        "pad": (flag, False),
        "seed": (_seed, None),
        "ragged": (_names, None),
    },
    "queue": {
        "capacity": (integer, None),
        "max_bytes": (integer, None),
        "on_full": (_on_full, "block"),
        "weights": (text, None),
        "max_lag": (lambda name, value: integer(name, value, least=0), None),
        "max_deliveries": (integer, 5),
    },
    "store": {},
    "weights": {},
}

# A table's settings have these only if it uses them, since older peers and journals refuse a name that they lack.
_LATER = "length", "stride", "pad", "seed", "ragged"


def value_in(kind: str, settings: Settings, name: str) -> Any:
    return settings.get(name, _KNOWN[kind][name][1])


def checked(kind: str, passed: Any) -> Settings:
    """The settings that someone passed, each in its one form. None stands for a setting that was not passed."""
    if not isinstance(passed, dict):
        raise Invalid(f"settings must be a map, not {quote(passed)}")
    known = _KNOWN[kind]
    if unknown := [name for name in passed if name not in known]:
        raise Invalid(f"a {kind} has no setting {quote(unknown[0])}")
    return {name: known[name][0](name, value) for name, value in passed.items() if value is not None}


def creates(kind: str, passed: Settings) -> bool:
    """Whether these settings create a resource, or only attach to it."""
    return not _KNOWN[kind] or "capacity" in passed or "max_bytes" in passed


def completed(kind: str, passed: Settings) -> Settings:
    """All the settings of a new resource. Refuses those that could never work together."""
    settings = {name: default for name, (_, default) in _KNOWN[kind].items()} | passed
    unused = []
    if kind == "replay":
        capacity, min_size, ratio = settings["capacity"], settings["min_size"], settings["samples_per_insert"]
        if capacity is not None and min_size > capacity:
            raise Invalid(f"min_size {min_size:,} is above capacity {capacity:,}, so sampling would wait for ever")
        for name in "capacity", "max_bytes":
            if settings["shard"] and settings[name] and settings[name] < settings["shard"][1]:
                raise Invalid(f"{name} {settings[name]} is too small to spread over {settings['shard'][1]} shards")
        if ratio is None and settings["slack"] is not None:
            raise Invalid("slack is the leeway of samples_per_insert, which is not set")
        if ratio is not None and settings["slack"] is None:
            settings["slack"] = min(max(1024.0, 64 * ratio), sys.float_info.max)
        _check_windows(settings)
        for name in _LATER:
            if settings["length" if name in ("stride", "pad") else name] is None:
                unused.append(name)
    if kind == "queue" and settings["max_lag"] is not None and settings["weights"] is None:
        raise Invalid("max_lag counts versions of some weights: name them with weights=")
    return {name: value for name, value in settings.items() if name not in unused}


def _check_windows(settings: Settings) -> None:
    length, capacity, shards = settings["length"], settings["capacity"], (settings["shard"] or (0, 1))[1]
    if length is None and (settings["stride"] != 1 or settings["pad"]):
        raise Invalid("stride and pad say how windows are cut, so they need length")
    if length is not None and capacity is not None and length > capacity // shards:
        share = f", over {shards} shards," if shards > 1 else ""
        raise Invalid(f"capacity {capacity:,}{share} holds no window of length {length:,}")
