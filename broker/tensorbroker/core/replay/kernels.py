"""The loops of `sum_tree` and `ring`, for Numba. Importing this compiles them.

They are bound by the latency of memory, so each first asks for all the cache lines that it is about to read.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from tensorbroker.wire import Array

_SHIFT = 4
_FAN = 1 << _SHIFT
_LINE_BYTES = 64

Four = tuple[float, float, float, float]

_inline: Callable[[Callable[..., Any]], Any] = numba.njit(forceinline=True)


def _kernel(signature: str) -> Callable[[Callable[..., None]], Any]:
    def compile_now(function: Callable[..., None]) -> Any:
        try:
            return numba.njit(signature, cache=True)(function)
        except RuntimeError:  # Numba has nowhere to keep a cache.
            return numba.njit(signature)(function)

    return compile_now


def _define_prefetch(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, word = cgutils.voidptr_t, ir.IntType(32)
        data = builder.bitcast(context.make_array(array)(context, builder, arguments[0]).data, pointer)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep_close, as_data = word(0), word(3), word(1)
        builder.call(function, [builder.gep(data, [arguments[1]]), read, keep_close, as_data])

    return numba.void(array, numba.int64), emit


_prefetch: Any = intrinsic(_define_prefetch)
"""Asks for the cache line at an offset, in bytes, into an array."""


@_inline
def _four(nodes: Array, first: int) -> Four:
    at, one = numba.uint64(first), numba.uint64(1)  # Numba would check a signed index for counting from the end.
    return nodes[at], nodes[at + one], nodes[at + one + one], nodes[at + one + one + one]


@_inline
def _sum(nodes: Array, first: int) -> float:
    a, b, c, d = _four(nodes, first)
    return float((a + b) + (c + d))


@_inline
def _quarters(nodes: Array, first: int) -> Four:
    return _sum(nodes, first), _sum(nodes, first + 4), _sum(nodes, first + 8), _sum(nodes, first + 12)


@_inline
def _pass(a: float, b: float, c: float, d: float, goal: float) -> tuple[int, float]:
    """Which of four masses holds the goal, and how far into it that is. It never picks a zero, and has no branch."""
    total = a + b + c + d
    one, two = (a <= goal) & (a < total), (a + b <= goal) & (a + b < total)
    three = (a + b + c <= goal) & (a + b + c < total)
    return one + two + three, goal - (a * one + b * two + c * three)


@_kernel("void(float64[::1], int64[::1], float64[::1], int64[::1])")
def descend(nodes: Array, starts: Array, chances: Array, out: Array) -> None:
    """Walks from the root to a leaf for each of `out`, with a chance for each walk and level."""
    count = len(out)
    out[:] = 0
    for level in range(len(starts) - 1, -1, -1):
        for walk in range(count):
            for line in range(0, 8 * _FAN, _LINE_BYTES):
                _prefetch(nodes, 8 * (starts[level] + (out[walk] << _SHIFT)) + line)
        for walk in range(count):
            first = starts[level] + (out[walk] << _SHIFT)
            a, b, c, d = _quarters(nodes, first)
            quarter, rest = _pass(a, b, c, d, chances[level * count + walk] * (a + b + c + d))
            a, b, c, d = _four(nodes, first + 4 * quarter)
            out[walk] = (out[walk] << _SHIFT) + 4 * quarter + _pass(a, b, c, d, rest)[0]


@_kernel("void(float64[::1], int64[::1], int64[::1], float64[::1])")
def assign(nodes: Array, starts: Array, slots: Array, masses: Array) -> None:
    """Sets some leaves, and recomputes all that lies above them."""
    for slot in slots:
        for line in range(0, 8 * _FAN, _LINE_BYTES):
            _prefetch(nodes, 8 * (slot & -_FAN) + line)
    for index in range(len(slots)):
        nodes[slots[index]] = masses[index]
    for level in range(1, len(starts)):
        for slot in slots:
            parent = slot >> (_SHIFT * level)
            a, b, c, d = _quarters(nodes, starts[level - 1] + (parent << _SHIFT))
            nodes[starts[level] + parent] = a + b + c + d


@_kernel("void(uint8[:, ::1], int64[::1], uint8[:, ::1])")
def gather(rows: Array, slots: Array, out: Array) -> None:
    width, ahead = rows.shape[1], 16
    for index in range(-ahead, len(slots)):
        if index + ahead < len(slots):
            for line in range(0, width + _LINE_BYTES - 1, _LINE_BYTES):
                _prefetch(rows, slots[index + ahead] * width + line)
        if index >= 0:
            source, target = rows[slots[index]], out[index]
            for at in range(width):
                target[at] = source[at]
