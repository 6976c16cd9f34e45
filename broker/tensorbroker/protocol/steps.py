"""What travels with the steps of a table that has a `length`, and with the windows that it serves.

Each step has a mark of two int64. The first names its episode: a number that its writer chose, and that no other
episode has. The second holds, from its lowest bit up: whether the step is the episode's last; in 31 bits, its serial
number; and its index. Two steps are consecutive only if their episodes are equal and their serial numbers follow each
other, so whatever loses a step leaves a break that no window crosses.

The index is the step's place in its episode, by which windows start at every `stride`-th. The broker counts it on from
the step before, and reads it only after a break. A stream always sends 0.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import INT64, Column

MARKS = Column(INT64.dtype, (2,), 16)

LAST, SERIAL_ONE, SERIAL, INDEX_SHIFT = 1, 2, 0xFFFF_FFFE, 32


def sample_columns(columns: Sequence[Column], length: int | None) -> list[Column]:
    """What one item of a sample holds. A window has `length` rows of each column, and then its steps' ids."""
    if length is None:
        return list(columns)
    return [Column(dtype, (length, *shape), length * nbytes) for dtype, shape, nbytes in (*columns, INT64)]


def why_no_window(figures: Mapping[str, Any], evicts: bool) -> str:
    """Why a table that holds some steps has no window, given the `windows` of its stats."""
    length, ended, longest = figures["length"], figures["ended_episodes"], figures["longest_episode"]
    if are_all_short(figures):
        episodes = f"all {ended:,} of its episodes are" if ended > 1 else "its one episode is"
        return (
            f"{episodes} shorter than length {length:,}, and the longest has {longest:,}; "
            "create the table with pad=True to keep the windows that an episode's end cuts short, or lower length"
        )
    if evicts and figures["stride"] > length:
        return f"its steps are evicted before the next window starts, at stride {figures['stride']:,}; lower that"
    if evicts:
        return (
            f"its steps are evicted before {length:,} of one episode are there (open episodes: "
            f"{figures['open_episodes']:,}); raise its capacity, or lower length"
        )
    return f"no episode has reached length {length:,} yet"


def are_all_short(figures: Mapping[str, Any]) -> bool:
    return bool(0 < figures["longest_episode"] < figures["length"] and not figures["pad"])


def require_steps(name: str, length: int | None, are_steps: bool) -> None:
    """Raises unless an insert has marks exactly if its table has a `length`."""
    if length and not are_steps:
        raise Invalid(f"replay {quote(name)} has length={length}, so it takes steps in order: add them to a stream()")
    if are_steps and not length:
        raise Invalid(f"replay {quote(name)} has no length, but these steps were added for a table that had one")
