"""A delta makes the new value of its base, bit for bit, or is refused."""

import copy

import cramjam
import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.wire import codec, delta, sparse
from tensorbroker.wire.value import Value
from tests import models

LIMITS = Limits()
DTYPES = "?", "u1", "<f2", "<f4", ">i4", "<f8", "<i8", "<c16"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(delta, "BLOCK", 1024)


def value_of(tree, frame=None):
    """With `frame`, it lies in frames of that size, as a value that came in chunks does."""
    value = codec.copied(codec.Flat(tree, LIMITS).snapshot())
    if frame:
        value.frames = [value.frames[0][start : start + frame].copy() for start in range(0, value.size, frame)]
    return value


def between(old, new):
    return delta.Delta(delta.encode(value_of(old), value_of(new), LIMITS), LIMITS)


def applied(tree, *deltas, **options):
    return codec.decode(delta.apply(value_of(tree), deltas, LIMITS, **options), LIMITS)


def noise(rng):
    dtype = np.dtype(rng.choice(DTYPES))
    return rng.integers(256, size=int(rng.choice([0, 1, 70, 900])) * dtype.itemsize, dtype=np.uint8).view(dtype)


def changed(tree, rng):
    tree = copy.deepcopy(tree) | {"step": int(rng.integers(1000))}
    for key in [key for key in tree if key.startswith("leaf")]:
        data, how = tree[key].view(np.uint8), rng.integers(10)
        if how < 6 and len(data):
            data[rng.integers(len(data), size=how * 3)] = rng.integers(256, size=how * 3)
        elif how == 6:
            tree[key] = noise(rng)
        elif how == 7:
            tree[f"leaf {rng.integers(1000)}"] = tree.pop(key)
    return tree


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_gives_every_bit_whatever_the_dtypes_keys_and_frames(seed):
    rng = np.random.default_rng(seed)
    trees = [{"frozen": rng.random(20_000)} | {f"leaf {n}": noise(rng) for n in range(6)}]
    for _ in range(3):
        trees.append(changed(trees[-1], rng))
    chain, keys = list(map(between, trees, trees[1:])), ["frozen", *list(trees[-1])[2::2]]
    for in_place in False, True:
        base = value_of(trees[0], frame=int(rng.choice([0, 192, 4096])))
        assert codec.same(codec.decode(delta.apply(base, chain, LIMITS, in_place=in_place), LIMITS), trees[-1])
        assert in_place or codec.same(codec.decode(base, LIMITS), trees[0])
    parts = [delta.Delta(each.select(keys), LIMITS) for each in chain]
    part = delta.apply(codec.select(value_of(trees[0]), keys, LIMITS), parts, LIMITS)
    assert codec.same(codec.decode(part, LIMITS), {key: trees[-1][key] if key in keys else None for key in trees[-1]})


def test_the_sign_of_a_zero_and_the_payload_of_a_nan_are_changes():
    old, new = np.zeros(4000, np.float32), np.zeros(4000, np.float32)
    old.view(np.uint32)[1], new.view(np.uint32)[1:3] = 0x7FC00001, (0x7FC00002, 0x80000000)
    assert applied(old, between(old, new)).tobytes() == new.tobytes()


def test_one_percent_of_small_steps_takes_under_one_percent_of_the_bytes(monkeypatch):
    monkeypatch.undo()
    old = models.model(1 << 20)
    assert between(old, models.step(copy.deepcopy(old))).value.size < 0.01 * models.size_of(old)


def test_a_tensor_that_changed_too_much_travels_whole_and_a_model_that_did_has_no_delta():
    old = models.model()
    new = old | {"a": models.model(seed=1)["a"]}
    assert 0.5 < between(old, new).value.size / models.size_of(old) < 0.55
    assert delta.encode(value_of(old), value_of(models.model(seed=1)), LIMITS) is None


def test_changes_at_the_start_of_every_block_do_not_pass_for_a_dense_model(monkeypatch):
    monkeypatch.setattr(delta, "BLOCK", 1 << 18)
    old = {n: np.zeros(1 << 18, np.uint8) for n in range(16)}
    new = copy.deepcopy(old)
    for table in new.values():
        table[:4096] = 1
    assert codec.same(applied(old, between(old, new)), new)


def test_memory_is_used_again_only_if_it_is_spent_and_its_own():
    old = models.model()
    chain = [between(old, models.step(copy.deepcopy(old)))]
    own, shared, frozen = value_of(old), value_of(old), value_of(old)
    shared.segment, frozen.frames = "1", [frozen.frames[0].tobytes()]
    reused = [delta.apply(base, chain, LIMITS, in_place=True).frames is base.frames for base in (own, shared, frozen)]
    assert reused == [True, False, False]


def test_recycled_memory_shows_through_nowhere():
    old = {"odd": np.ones(3, np.uint8), "rest": np.zeros(9001, np.uint8)}
    size = value_of(old).size
    result = delta.apply(value_of(old), [between(old, old)], LIMITS, into=Value(b"", size, [np.full(size, 7, "u1")]))
    assert np.count_nonzero(result.frames[0]) == 3


def test_another_base_fails_the_checksum_even_where_nothing_changed():
    old, other = models.model(), models.model()
    other["b"]["w"][-1] = 0
    with pytest.raises(tb.Invalid, match="fails its checksum"):
        applied(other, between(old, old))
    with pytest.raises(tb.Invalid, match="does not fit"):
        applied({"x": np.zeros(3)}, between(old, old))


def test_no_flipped_bit_gives_a_wrong_tensor():
    old = {"w": np.arange(2000, dtype=np.uint16)}
    new = {"w": old["w"] + (old["w"] % 50 == 0)}
    sound, refused = codec.copied(between(old, new).value), 0
    for at in range(sound.size):
        flawed = codec.copied(sound)
        flawed.frames[0][at] ^= 1 << at % 8
        try:
            assert applied(old, delta.Delta(flawed, LIMITS))["w"].tobytes() == new["w"].tobytes()
        except tb.Error:
            refused += 1
    assert refused > sound.size // 2  # The rest is padding.


@pytest.mark.parametrize(
    ("planes", "why"),
    [(bytes(50 << 20), "expands past its size"), (bytes(5), "expands to 5"), (b"\xff" * 12, "past the end")],
    ids=["too long", "too short", "too far"],
)
def test_a_patch_is_held_to_its_block(planes, why):
    block = np.zeros(100, np.uint16)
    with pytest.raises(tb.Invalid, match=why):
        sparse.apply(memoryview(bytes(cramjam.zstd.compress(planes, level=1))), 2, block)
    assert not block.any()
