"""A table's images, and what each writer may refer to without sending it again.

A writer numbers its distinct images as it meets them. Its items hold those numbers, and stored items hold addresses.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from tensorbroker._errors import LimitExceeded
from tensorbroker.images.arena import Arena, Placement, take_runs
from tensorbroker.images.codec import ImageCodec, Images
from tensorbroker.images.heap import Heap
from tensorbroker.wire import Array

_REMEMBERED = 1 << 15  # A writer may refer to at most so many earlier images of each group.
_NONE = np.zeros((3, 0), np.int64)


class UnknownImage(Exception):
    """An insert refers to an image that is not here, or whose page must be reused."""


class _GroupPlan(NamedTuple):
    known: Array  # Its three rows are the images' sorted numbers, their addresses, and the last items to use them.
    places: list[Array]  # Each field's images have these positions in `known`.
    placement: Placement


class Admission(NamedTuple):
    plans: list[_GroupPlan]
    growth: int
    first: int


class ImageStore:
    """An arena for each group of fields, and the images that each writer has sent. The loop's thread owns it."""

    def __init__(self, codec: ImageCodec, slots: int, limit: int, reach: int) -> None:
        """The arenas grow to `limit` bytes together, though an earlier run's images may lie as far as `reach`."""
        counts = [sum(codec.columns[field].shape[0] for field in group.fields) for group in codec.groups]
        sizes = [count * group.image_bytes for group, count in zip(codec.groups, counts, strict=True)]
        if codec.schema.ragged:  # Nothing is known yet of their sizes.
            sizes[-1] = sum(sizes[:-1]) // 2 + 1
        self.arenas: list[Arena | Heap] = []
        self._limit = limit
        self._kept: list[int] = []  # No other group may take these bytes, since a page never changes groups.
        for group, count, size in zip(codec.groups, counts, sizes, strict=True):
            share = limit * size // sum(sizes)
            self.arenas.append(Heap(group, reach, share) if group.ragged else Arena(group, slots, count, reach, share))
            self._kept.append(max(share // 2, self.arenas[-1].page_bytes))
        self.writers: dict[Hashable, list[Array]] = {}

    def admit(
        self, writer: Hashable, columns: Sequence[Array], groups: Sequence[Images], first: int, room: int
    ) -> Admission:
        """Plans an insert and changes nothing. Items before `first` are evicted anyway; `room` is in bytes."""
        plans, growth = [], 0
        histories = self.writers.get(writer) or [_NONE] * len(groups)
        claims = [max(arena.bytes, kept) for arena, kept in zip(self.arenas, self._kept, strict=True)]
        for index, (arena, images, history) in enumerate(zip(self.arenas, groups, histories, strict=True)):
            allowance = min(room - growth, self._limit - (sum(claims) - claims[index]) - arena.bytes)
            history = history[:, history[2] >= first]  # The pages of older images may have been reused.
            # If the pages of the images that the insert refers to must be reused, it has to carry its own copies.
            plan = _plan(arena, columns, images, history, first, allowance)
            plan = plan or _plan(arena, columns, images, _NONE, first, allowance)
            if plan is None:
                what = "text and ragged fields" if arena.group.ragged else "frames"
                raise LimitExceeded(f"the {images.blocks.nbytes:,} bytes of one insert's {what} do not fit")
            plans.append(plan)
            claims[index] = max(claims[index], arena.bytes + plan.placement.growth)
            growth += plan.placement.growth
        return Admission(plans, growth, max(plan.placement.first for plan in plans))

    def commit(self, writer: Hashable, admission: Admission, columns: list[Array], last_item: int, floor: int) -> None:
        """Stores the images, and turns the numbers in `columns` into addresses. Numbers below `floor` are dropped."""
        histories = []
        for arena, (known, places, placement) in zip(self.arenas, admission.plans, strict=True):
            for field, place in zip(arena.group.fields, places, strict=True):
                columns[field] = known[1].take(place)
                known[2, place] = last_item
            arena.commit(placement, known[1, known[2] == last_item], last_item)
            histories.append(
                _NONE if arena.group.ragged else known[:, known[0].searchsorted(floor) :][:, -_REMEMBERED:]
            )
        if writer is not None:
            self.writers[writer] = histories

    def used_by(self, columns: Sequence[Array], groups: Sequence[Images]) -> list[Images]:
        """Only the images that these rows refer to."""
        found = []
        for arena, images in zip(self.arenas, groups, strict=True):
            numbers = np.concatenate([columns[field] for field in arena.group.fields], axis=1)
            found.append(_select(images, np.flatnonzero(np.isin(images.numbers, numbers))))
        return found

    def pack(self, columns: list[Array]) -> list[Images]:
        """The distinct images that some rows use. Their addresses in `columns` become positions among those."""
        groups = []
        for arena in self.arenas:
            fields = arena.group.fields
            addresses = np.concatenate([columns[field] for field in fields], axis=1)
            places: Array
            if arena.group.ragged:  # Its values stay in the order of their items.
                distinct, places = addresses.reshape(-1), np.arange(addresses.size)
            else:
                distinct, places = np.unique(addresses, return_inverse=True)
            places, at = places.reshape(len(columns[fields[0]]), -1), 0
            for field in fields:
                width = columns[field].shape[1]
                columns[field], at = places[:, at : at + width], at + width
            groups.append(arena.read(distinct))
        return groups


def _plan(
    arena: Arena | Heap, columns: Sequence[Array], images: Images, history: Array, first: int, allowance: int
) -> _GroupPlan | None:
    fresh = _fresh(images, history[0])
    numbers = np.concatenate([history[0], fresh.numbers])
    order = numbers.argsort(kind="stable")
    places = [_find(numbers[order], columns[field]) for field in arena.group.fields]
    used = order[np.concatenate([place.reshape(-1) for place in places])]
    placement = arena.place(fresh, history[1, used[used < history.shape[1]]], first, allowance)
    if placement is None:
        return None
    added = np.stack([fresh.numbers, placement.addresses, np.full(len(fresh.numbers), -1)])
    return _GroupPlan(np.concatenate([history, added], axis=1)[:, order], places, placement)


def _select(images: Images, where: Array) -> Images:
    lengths = images.lengths[where]
    return Images(images.numbers[where], lengths, take_runs(images.blocks, images.starts()[where], lengths))


def _fresh(images: Images, held: Array) -> Images:
    """The images that are not held already, once each. Usually that is all of them."""
    numbers = images.numbers
    if not len(numbers) or ((numbers[1:] > numbers[:-1]).all() and (not len(held) or numbers[0] > held[-1])):
        return images
    distinct, where = np.unique(numbers, return_index=True)
    return _select(images, where[~np.isin(distinct, held)])


def _find(numbers: Array, wanted: Array) -> Array:
    places: Array = numbers.searchsorted(wanted)
    if not len(numbers) or (numbers.take(places, mode="clip") != wanted).any():
        raise UnknownImage
    return places
