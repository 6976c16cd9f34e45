"""A table's frames, and what each writer may refer to without sending it again.

A writer numbers its distinct frames as it meets them. Its items hold those numbers; the table's hold addresses.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorbroker._errors import LimitExceeded
from tensorbroker.images.arena import Arena, Placement, take_runs
from tensorbroker.images.codec import Frames, Framing
from tensorbroker.wire.dtypes import Array

_REMEMBERED = 1 << 15  # frames of one writer and reel, at most
_NONE = np.zeros((3, 0), np.int64)


class Missing(Exception):
    """An insert refers to a frame that is not here, or that is in the way."""


class _Plan(NamedTuple):
    known: Array  # rows of numbers in order, their addresses, and the last items to use them
    places: list[Array]  # for each field, where its frames are in `known`
    placement: Placement


class Admission(NamedTuple):
    plans: list[_Plan]
    growth: int
    first: int


class FrameStore:
    def __init__(self, framing: Framing, slots: int, limit: int) -> None:
        counts = [sum(framing.columns[field].shape[0] for field in reel.fields) for reel in framing.reels]
        raw = sum(count * reel.frame_bytes for reel, count in zip(framing.reels, counts, strict=True))
        self.arenas: list[Arena] = []
        self._limit = limit
        self._kept: list[int] = []  # bytes that no other reel may take, since a page never changes reels
        for reel, count in zip(framing.reels, counts, strict=True):
            share = limit * count * reel.frame_bytes // raw
            self.arenas.append(Arena(reel, slots, count, limit, share))
            self._kept.append(max(share // 2, self.arenas[-1].page_bytes))
        self.writers: dict[Hashable, list[Array]] = {}

    def admit(
        self, writer: Hashable, columns: Sequence[Array], reels: Sequence[Frames], first: int, room: int
    ) -> Admission:
        """Plans an insert and changes nothing. Items before `first` are evicted anyway; `room` is in bytes."""
        plans, growth = [], 0
        histories = self.writers.get(writer) or [_NONE] * len(reels)
        claims = [max(arena.bytes, kept) for arena, kept in zip(self.arenas, self._kept, strict=True)]
        for index, (arena, frames, history) in enumerate(zip(self.arenas, reels, histories, strict=True)):
            allowance = min(room - growth, self._limit - (sum(claims) - claims[index]) - arena.bytes)
            history = history[:, history[2] >= first]  # the others' pages may be in new hands
            # Where the pages of the frames that it refers to are in the way, it must bring its own copies.
            plan = _plan(arena, columns, frames, history, first, allowance)
            plan = plan or _plan(arena, columns, frames, _NONE, first, allowance)
            if plan is None:
                raise LimitExceeded(f"the {frames.blocks.nbytes:,} bytes of one insert's frames do not fit")
            plans.append(plan)
            claims[index] = max(claims[index], arena.bytes + plan.placement.growth)
            growth += plan.placement.growth
        return Admission(plans, growth, max(plan.placement.first for plan in plans))

    def commit(self, writer: Hashable, admission: Admission, columns: list[Array], last_item: int, floor: int) -> None:
        """Stores the frames, and turns the numbers in `columns` into addresses. The writer is past `floor`."""
        histories = []
        for arena, (known, places, placement) in zip(self.arenas, admission.plans, strict=True):
            for field, place in zip(arena.reel.fields, places, strict=True):
                columns[field] = known[1].take(place)
                known[2, place] = last_item
            arena.commit(placement, known[1, known[2] == last_item], last_item)
            histories.append(known[:, known[0].searchsorted(floor) :][:, -_REMEMBERED:])
        if writer is not None:
            self.writers[writer] = histories

    def used_by(self, columns: Sequence[Array], reels: Sequence[Frames]) -> list[Frames]:
        """Only those of some frames that these rows refer to."""
        found = []
        for arena, frames in zip(self.arenas, reels, strict=True):
            numbers = np.concatenate([columns[field] for field in arena.reel.fields], axis=1)
            found.append(_select(frames, np.flatnonzero(np.isin(frames.numbers, numbers))))
        return found

    def pack(self, columns: list[Array]) -> list[Frames]:
        """The distinct frames that some rows use. Their addresses in `columns` become positions among those."""
        reels = []
        for arena in self.arenas:
            fields = arena.reel.fields
            addresses = np.concatenate([columns[field] for field in fields], axis=1)
            distinct, places = np.unique(addresses, return_inverse=True)
            places, at = places.reshape(len(columns[fields[0]]), -1), 0
            for field in fields:
                width = columns[field].shape[1]
                columns[field], at = places[:, at : at + width], at + width
            reels.append(arena.read(distinct))
        return reels


def _plan(
    arena: Arena, columns: Sequence[Array], frames: Frames, history: Array, first: int, allowance: int
) -> _Plan | None:
    fresh = _fresh(frames, history[0])
    numbers = np.concatenate([history[0], fresh.numbers])
    order = numbers.argsort(kind="stable")
    places = [_find(numbers[order], columns[field]) for field in arena.reel.fields]
    used = order[np.concatenate([place.reshape(-1) for place in places])]
    placement = arena.place(fresh, history[1, used[used < history.shape[1]]], first, allowance)
    if placement is None:
        return None
    added = np.stack([fresh.numbers, placement.addresses, np.full(len(fresh.numbers), -1)])
    return _Plan(np.concatenate([history, added], axis=1)[:, order], places, placement)


def _select(frames: Frames, where: Array) -> Frames:
    lengths = frames.lengths[where]
    return Frames(frames.numbers[where], lengths, take_runs(frames.blocks, frames.starts()[where], lengths))


def _fresh(frames: Frames, held: Array) -> Frames:
    """The frames that are not held already, once each. Usually that is all of them."""
    numbers = frames.numbers
    if not len(numbers) or ((numbers[1:] > numbers[:-1]).all() and (not len(held) or numbers[0] > held[-1])):
        return frames
    distinct, where = np.unique(numbers, return_index=True)
    return _select(frames, where[~np.isin(distinct, held)])


def _find(numbers: Array, wanted: Array) -> Array:
    places: Array = numbers.searchsorted(wanted)
    if not len(numbers) or (numbers.take(places, mode="clip") != wanted).any():
        raise Missing
    return places
