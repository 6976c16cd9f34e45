"""Bounds the memory that queue items pin beyond their own, by keeping alive the block of rows that they arrived in."""

from dataclasses import dataclass, field
from typing import Protocol

from tensorbroker.wire import Value

_MOST_WASTE = 32 << 20
_SEGMENT_DISCOUNT = 4  # What segments waste counts for less, since much of it is room that producers are yet to fill.


class Part(Protocol):
    """Some of a block's rows."""

    value: Value

    @property
    def nbytes(self) -> int: ...

    def detach(self) -> None: ...


@dataclass(slots=True, eq=False)
class _Block:
    size: int
    used: int = 0
    parts: set[Part] = field(default_factory=set)


@dataclass(slots=True)
class Allowance:
    """What several `Blocks` may still waste between them."""

    left: int


def allowance(memory: int) -> Allowance:
    return Allowance(min(_MOST_WASTE, memory // 16))


class Blocks:
    """Some queues' blocks. If they waste too much, what is left of the one that has wasted longest is copied out.

    A block that is being consumed in order goes before that happens, so a flowing queue copies nothing.
    """

    def __init__(self, memory: int, shared: Allowance | None = None) -> None:
        """Whoever overdraws a `shared` allowance copies its own blocks out, and never another's."""
        self.waste = 0
        self._allowed, self._shared = allowance(memory).left, shared or allowance(memory)
        self._blocks: dict[Value | str, _Block] = {}  # Several values may lie in one segment, which is then the key.
        self._wasteful: dict[Value | str, int] = {}

    def add(self, part: Part) -> None:
        value = part.value
        key = value.segment or value
        if (block := self._blocks.get(key)) is None:
            if part.nbytes == value.size and not value.segment:
                return
            block = self._blocks[key] = _Block(len(value.frames[0].base) if value.segment else value.size)
        block.parts.add(part)
        self._use(key, block, part.nbytes)

    def split(self, first: Part, rest: Part) -> None:
        """One part has been cut in two."""
        key = first.value.segment or first.value
        if key not in self._blocks:  # It had a block to itself, and so was not counted.
            self._blocks[key] = _Block(first.value.size, first.nbytes + rest.nbytes)
        self._blocks[key].parts |= {first, rest}

    def remove(self, part: Part) -> None:
        key = part.value.segment or part.value
        if block := self._blocks.get(key):
            block.parts.discard(part)
            self._use(key, block, -part.nbytes)

    def _use(self, key: Value | str, block: _Block, size: int) -> None:
        block.used += size
        waste = block.size - block.used
        if block.parts and waste > block.size // 4:
            waste //= _SEGMENT_DISCOUNT if type(key) is str else 1
            self._count(waste - self._wasteful.get(key, 0))
            self._wasteful[key] = waste
        else:
            self._count(-self._wasteful.pop(key, 0))
        if not block.parts:
            del self._blocks[key]
        while self.waste > self._allowed or self._shared.left < 0:
            oldest = next(iter(self._wasteful))
            self._count(-self._wasteful.pop(oldest))
            for part in self._blocks.pop(oldest).parts:
                part.detach()

    def _count(self, waste: int) -> None:
        self.waste += waste
        self._shared.left -= waste
