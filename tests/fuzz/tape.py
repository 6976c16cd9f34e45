"""A fuzzer's bytes, read as choices. An exhausted tape reads zeros, and zero always chooses what is well formed."""

import itertools
import math
from typing import Any, NamedTuple

import msgpack

ODD = (
    *(0, 1, -1, 2, 3, 7, 64, 255, 1000, 1 << 16, 1 << 20, 1 << 31, 1 << 40, 1 << 57, (1 << 62) - 1),
    *((1 << 63) - 1, 1 << 63, (1 << 64) - 1, -(1 << 63)),
    *(0.0, 0.5, 2.0, -1.5, 5e-324, 1e-300, 1e18, 1e308, math.inf, -math.inf, math.nan),
    *(None, True, False, "", "k", "leaf", "int", "list", "../x", "\0", "é\n", "x" * 2000, b"", b"\x90", b"\xff" * 9),
    *([], [0], [None], [[]], ["k", "k"], [1, 2, 3], [0, 1 << 57], {}, {"k": {}}, {0: 0}, {None: 0}),
    *(["leaf", 0], ["int", "f" * 5000], msgpack.ExtType(1, b"")),
)
"""Values that are wrong nearly everywhere, or right only just."""

_WORDS = [word.to_bytes(8, "little") for word in (0, 1, 1 << 31, 1 << 62, 1 << 63, (1 << 64) - 1, 0x7FF << 52)]


class Packed(NamedTuple):
    """A field that travels as msgpack within msgpack, kept as a tree so that mutations reach into it."""

    tree: Any


class Tape:
    def __init__(self, data):
        self._data = iter(data)
        self.byte = itertools.chain(self._data, itertools.repeat(0)).__next__

    def pick(self, choices):
        return choices[self.byte() % len(choices)]

    def rarely(self, one_in):
        return self.byte() % one_in == one_in - 1

    def take(self, size=None):
        return bytes(itertools.islice(self._data, size))

    def mutate(self, tree):
        """A copy of a tree with one node replaced, nudged, removed or repeated."""
        kind, how = type(tree), self.byte()
        if kind is Packed and how % 16:
            return Packed(self.mutate(tree.tree))
        if kind in (dict, list) and tree and how % 16:
            copy = tree.copy()
            key = self.pick(list(copy) if kind is dict else range(len(copy)))
            if how % 16 == 1:
                del copy[key]
            elif how % 16 == 2 and kind is list:
                copy.append(copy[key])
            else:
                copy[key] = self.mutate(copy[key])
            return copy
        if kind is int and how % 2 and abs(tree) < 1 << 62:
            return tree + self.pick((1, -1, 2, 8, -8, 64, -64))
        if kind is bytes and how % 2:
            return self.damage(tree)
        return self.pick(ODD)

    def damage(self, data):
        """Some bytes with a bit flipped, a word or a run overwritten, a run added or removed, or the end cut off."""
        how, at = self.byte() % 6, (self.byte() | self.byte() << 8) % (len(data) + 1)
        if how == 0:
            return data[:at] + bytes([byte ^ 1 << self.byte() % 8 for byte in data[at : at + 1]]) + data[at + 1 :]
        if how == 1:
            return (data[: at & -8] + self.pick(_WORDS) + data[(at & -8) + 8 :])[: len(data)]
        if how == 2:
            return data[:at]
        run = self.take(self.byte() % 16 + 1)
        return data[:at] + (b"" if how == 3 else run) + data[at + (0 if how == 4 else len(run)) :]


def pack(tree):
    return msgpack.packb(tree, strict_types=True, default=_plain)


def _plain(node):
    return pack(node.tree) if type(node) is Packed else list(node)
