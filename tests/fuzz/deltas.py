"""Deltas for the fuzzers: sound ones between a few small versions, and the same with a flaw."""

import functools
import itertools

import numpy as np

from tensorbroker.wire import codec, delta
from tensorbroker.wire.value import Value
from tests.fuzz.shapes import LIMITS, joined
from tests.fuzz.tape import pack


def _version(number):
    w = np.arange(400, dtype=np.int16)
    w[number::40] = -1
    tree = {"w": w, "frozen": np.ones(90), "bias": np.full(2 + number // 2, number), "step": number}
    return codec.copied(codec.Flat(tree, LIMITS).snapshot())


VERSIONS = list(map(_version, range(3)))


@functools.cache
def sound(old, new):
    return codec.copied(delta.encode(VERSIONS[old], VERSIONS[new], LIMITS)).frames[0].tobytes()


def value_of(data):
    return Value(pack([["leaf", 0], [["bytes", "|u1", [len(data)]]]]), len(data), [data] if data else [])


def fields_of(value):
    """The manifest and the payload of a publish of this value, with None for its meta."""
    return [[value.layout, value.size, None], [pack([None, []]), 0, None]], joined(list(map(bytes, value.frames)))


def publish(tape, header, weights):
    """Makes a publish one of these versions, or a delta from whichever of them the weights hold. Returns its data."""
    new, newest = tape.byte() % len(VERSIONS), weights.newest if weights else None
    layouts = [version.layout for version in VERSIONS]
    if newest and newest.values and newest.values[0].layout in layouts:
        data = sound(layouts.index(newest.values[0].layout), new)
        header["base"], value = newest.stamp, value_of(tape.damage(data) if tape.rarely(3) else data)
    else:
        value = VERSIONS[new]
    header["values"], data = fields_of(value)
    return data


def deltas(tape):
    old, new = tape.pick(list(itertools.product(range(len(VERSIONS)), repeat=2)))
    data = sound(old, new)
    for _ in range(tape.byte() % 3):
        data = tape.damage(data)
    found, base = delta.Delta(value_of(data), LIMITS), codec.copied(VERSIONS[old])
    if tape.rarely(3):
        found, base = delta.Delta(found.select(["w", "bias"]), LIMITS), codec.select(base, ["w", "bias"], LIMITS)
    result = delta.apply(base, [found], LIMITS, in_place=tape.rarely(2))
    if result.layout == VERSIONS[new].layout:
        assert codec.same(codec.decode(result, LIMITS), codec.decode(VERSIONS[new], LIMITS)), "a flaw passed"
