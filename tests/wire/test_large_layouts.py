"""A layout of thousands of leaves is checked as strictly as a small one, but each distinct entry only once."""

import gc
import random
import tracemalloc

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import SMALL, Limits
from tensorbroker.wire import codec, layout, selection
from tensorbroker.wire.cache import SizedCache
from tensorbroker.wire.value import Value

SOUND = ["numpy", "<f4", [1]]
PADDING = "x" * SMALL


def packed(tree, entries, padding=PADDING):
    return msgpack.packb([{"padding": padding, "tree": tree}, entries])


def outcome(data, limits):
    try:
        parsed = layout.parse(data, limits)
    except tb.Error as error:
        return type(error)
    return parsed.tree.get("tree"), parsed.leaves, parsed.order, parsed.offsets, parsed.size


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def model(name, fill=0):
    return {f"{name}.{index}.weight": np.full(1 + index % 3, fill + index, np.float32) for index in range(2000)}


def test_each_distinct_entry_is_checked_once_and_a_later_version_not_at_all(monkeypatch):
    checked = counted(monkeypatch, layout, "_leaf")
    data = codec.Flat(model("checked once"), Limits()).data
    assert len(data) >= SMALL
    assert len(layout.parse(bytes(bytearray(data)), Limits()).leaves) == 2000
    assert len(checked) == 3


def test_a_cached_layout_is_still_held_to_other_limits():
    data = packed(None, [SOUND] * 3)
    layout.parse(data, Limits())
    with pytest.raises(tb.LimitExceeded, match="leaves"):
        layout.parse(data, Limits(leaves=2))


@pytest.mark.parametrize("shape", [[1.0], [True], [-1], [[1]]], ids=str)
def test_an_entry_that_resembles_a_sound_one_is_refused(shape):
    with pytest.raises(tb.Invalid, match="impossible shape"):
        layout.parse(packed(None, [SOUND, ["numpy", "<f4", shape]]), Limits())


@pytest.mark.parametrize(
    "data",
    [packed(None, [SOUND]) + b"\0", packed(None, [SOUND])[:-1], packed(None, {}), msgpack.packb([PADDING, [], []])],
    ids=["trailing", "cut short", "no list", "three parts"],
)
def test_a_large_layout_that_is_malformed_is_invalid(data):
    with pytest.raises(tb.Invalid, match="layout"):
        layout.parse(data, Limits())


def test_a_damaged_layout_has_the_same_outcome_large_as_small():
    tree = {"a": ["list", ["leaf", 0], ["leaf", 1]], 3: ["int", "ff"]}
    entries = [SOUND, ["torch", "bfloat16", [200, 200], "cast"], SOUND, ["str", "|u1", [0]]]
    rng, (small, large), accepted = random.Random(0), (packed(tree, entries, text) for text in ("", PADDING)), 0
    tail = small[small.index(b"tree") + 4 :]
    for _ in range(500):
        damaged = bytearray(tail)
        damaged[rng.randrange(len(tail))] = rng.choice([rng.randrange(256), rng.choice(tail)])
        first, second = (outcome(data[: -len(tail)] + damaged, Limits()) for data in (small, large))
        assert repr(first) == repr(second)
        accepted += type(first) is tuple
    assert 0 < accepted < 500


@pytest.mark.parametrize("distinct", [False, True])
def test_a_cached_layout_takes_no_more_memory_than_it_is_charged(distinct):
    entries = [["numpy", "<f4", [300 + index * distinct, 300]] for index in range(2000)]
    data = packed(["list", *(["leaf", index] for index in range(2000))], entries)
    tracemalloc.start()
    try:
        parsed = layout.parse(data, Limits())
        gc.collect(0)
        assert tracemalloc.get_traced_memory()[0] + len(data) <= parsed.memory + (32 << 10)
    finally:
        tracemalloc.stop()


def test_the_cache_keeps_what_was_used_last_within_its_bytes():
    cache, made = SizedCache(3 * SMALL, len), []

    def make(name, blocks=1):
        made.append(name)
        return bytes(blocks * SMALL)

    for name in "abcad":
        cache.get(make, name)
    cache.get(make, "too large", 4)
    for name in "cadb":
        cache.get(make, name)
    assert made == ["a", "b", "c", "d", "too large", "b"]


def test_a_later_version_is_selected_with_no_walk_and_in_one_piece(monkeypatch):
    trees = [{"critic": model("critic", fill), "actor": model("actor", fill)} for fill in (0, 1)]
    first, second = (codec.copied(codec.Flat(tree, Limits()).snapshot()) for tree in trees)
    codec.select(first, ["actor"], Limits())
    walks = counted(monkeypatch, selection, "renumber")
    part = codec.select(Value(bytes(bytearray(second.layout)), second.size, second.frames), ["actor"], Limits())
    assert (walks, len(part.frames)) == ([], 1)
    actor = codec.decode(part, Limits())["actor"]
    assert {key: array.tolist() for key, array in actor.items()} == {
        key: array.tolist() for key, array in trees[1]["actor"].items()
    }


def test_selecting_leaves_the_whole_as_it_was():
    tree = {"a": np.zeros(1), "b": np.ones(2)}
    value = codec.Flat(tree, Limits()).snapshot()
    codec.select(value, ["b"], Limits())
    assert codec.same(codec.decode(value, Limits()), tree)
