"""Several values in the frames of one or more messages."""

import random

import numpy as np
import pytest

from tensorbroker._limits import CHUNK, SMALL, Limits
from tensorbroker.wire import codec, multipart

LIMITS = Limits()
NOISE = np.random.default_rng(0).integers(0, 256, 2 * CHUNK + 200, np.uint8)


def ship(values, keep=bytearray):
    """The values as the other end gets them, and the frames of each message."""
    manifest, messages = multipart.split(values, lambda value: False)
    reassembler = multipart.Reassembler(manifest, LIMITS, None)
    for frames in messages:
        assert not (frames and reassembler.complete)
        reassembler.add([bytes(frame) for frame in frames])
    assert reassembler.complete
    return reassembler.finish(keep), messages


def encode(tree):
    return codec.Flat(tree, LIMITS).snapshot()


@pytest.mark.parametrize("seed", range(30))
def test_values_of_any_sizes_survive_two_hops_in_bounded_messages(seed):
    rng = random.Random(seed)
    sizes = [0, 1, 63, 64, 65, 40_000, SMALL - 1, SMALL, SMALL + 1] * 3 + [CHUNK - 1, CHUNK, 2 * CHUNK + 1]
    trees = [
        [NOISE[rng.randrange(100) :][: rng.choice(sizes)] for _ in range(rng.randrange(4))]
        for _ in range(rng.randint(1, 5))
    ]
    stored, first = ship([encode(tree) for tree in trees], bytes)
    rng.shuffle(order := list(range(len(trees))))
    received, second = ship([stored[index] for index in order])
    assert max(sum(map(len, frames)) for frames in first + second) <= CHUNK
    for index, value in zip(order, received, strict=True):
        for copy in value, codec.copied(value):
            decoded = codec.decode(copy, LIMITS)
            assert all(np.array_equal(*pair) for pair in zip(decoded, trees[index], strict=True))


def test_many_small_values_share_one_frame():
    received, messages = ship([encode(np.full(3, index)) for index in range(200)])
    assert [len(frames) for frames in messages] == [1]
    assert [codec.decode(value, LIMITS)[2] for value in received] == list(range(200))


def test_small_leaves_that_add_up_to_more_than_a_chunk_are_split():
    tree = [NOISE[index:][:60_001] for index in range(150)]
    (value,), messages = ship([encode(tree)])
    assert len(messages) == 3
    assert all(map(np.array_equal, codec.decode(value, LIMITS), tree))


@pytest.mark.parametrize(("size", "is_copied"), [(100, True), (SMALL, False)])
def test_a_small_frame_is_copied_so_that_it_pins_no_receive_buffer(size, is_copied):
    (value,), _ = ship([encode(NOISE[:size])])
    assert isinstance(value.frames[0], bytearray) == is_copied
