"""`reserve`: filling an item in place."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.shm.helpers import CHUNKED, LARGE, block, die, drain, mark_of, run_until_killed, without_gc

sizes = pytest.mark.parametrize("size", [64, LARGE, CHUNKED])


@pytest.fixture
def queue(connect, shm):
    return connect(shm=shm).queue("q", capacity=8)


@sizes
def test_what_is_filled_in_place_is_put_on_a_clean_exit(queue, size):
    like = {"obs": block(0, size), "rest": [torch.zeros(3, dtype=torch.bfloat16), np.zeros((), bool)]}
    with queue.reserve(like=like) as out:
        out["obs"][:] = 7
        out["rest"][0].fill_(1.5)
        out["rest"][1][...] = True
        assert len(queue) == 0
    item = queue.pop()
    assert (mark_of(item["obs"]), item["obs"].nbytes, mark_of(like["obs"])) == (7, size, 0)
    assert (item["rest"][0].dtype, item["rest"][0].tolist(), item["rest"][1]) == (torch.bfloat16, [1.5] * 3, True)


@sizes
def test_a_buffer_is_not_reused_while_its_item_is_in_the_queue(queue, size):
    for mark in range(6):
        with queue.reserve(like=block(0, size)) as out:
            out[:] = mark
    assert [mark_of(item) for item in drain(queue)] == list(range(6))


def test_buffers_are_recycled(queue):
    like, written = block(0), []
    with without_gc():
        for mark in range(1, 41):
            with queue.reserve(like=like) as out:
                written.append(out[-1] != 0)
                out[:] = mark
            queue.pop()
    assert sum(written) >= 30


def test_reservations_that_are_open_together_have_buffers_of_their_own(queue):
    with queue.reserve(like=block(0)) as outer, queue.reserve(like=block(0)) as inner:
        outer[:], inner[:] = 1, 2
    assert [mark_of(item) for item in drain(queue)] == [2, 1]


def test_an_exception_in_the_block_puts_nothing(queue):
    with pytest.raises(KeyError), queue.reserve(like=block(0)) as out:
        out[:] = 1
        raise KeyError
    assert len(queue) == 0


def test_a_producer_killed_in_the_block_delivers_nothing_and_holds_no_place(connect, shm):
    queue = connect(shm=shm).queue("q", capacity=1)

    def produce():
        with queue.reserve(like=block(0)) as out:
            out[:] = 1
            die()

    run_until_killed(produce)
    queue.put(block(2))
    assert [mark_of(item) for item in drain(queue)] == [2]


@sizes
def test_leaves_that_are_not_arrays_keep_the_value_of_like_unless_replaced(queue, size):
    like = {"obs": block(0, size), "step": 0, "reward": np.float32(0), "env": "é" * 300, "gamma": np.float64(0.5)}
    with queue.reserve(like=like) as out:
        out["obs"][:] = 1
        out["step"], out["reward"] = 41, np.float32(2)
    item = queue.pop()
    assert mark_of(item.pop("obs")) == 1
    assert item == {"step": 41, "reward": 2, "env": "é" * 300, "gamma": 0.5}


@pytest.mark.parametrize(
    "change",
    [
        lambda out: out.update(a=np.full_like(out["a"], 9)),
        lambda out: out.update(a=out["b"], b=out["a"]),
        lambda out: out.update(a=out["a"][:3]),
        lambda out: out.update(a=out["a"][::-1]),
        lambda out: out.update(c=np.ones(2)),
        lambda out: out.pop("a"),
    ],
    ids=["replaced", "swapped", "shortened", "reversed", "added", "removed"],
)
def test_the_tree_is_put_as_it_stands_at_the_end_of_the_block(queue, change):
    with queue.reserve(like={"a": block(0), "b": block(0)}) as out:
        out["a"][:], out["b"][:] = np.arange(LARGE // 4), -1
        change(out)
        expected = {key: array.copy() for key, array in out.items()}
    item = queue.pop()
    assert item.keys() == expected.keys()
    assert all(np.array_equal(item[key], expected[key]) for key in item)


def test_like_needs_no_memory_of_its_own(queue):
    with queue.reserve(like=np.broadcast_to(np.int32(0), (512, 512))) as out:
        out[:] = np.arange(512)
    assert (queue.pop() == np.arange(512)).all()


def test_a_full_queue_times_out_and_puts_nothing(connect, shm):
    queue = connect(shm=shm).queue("q", capacity=1)
    queue.put(block(0))
    with pytest.raises(tb.Timeout, match="is full"), queue.reserve(like=block(0), timeout=0.01) as out:
        out[:] = 1
    assert [mark_of(item) for item in drain(queue)] == [0]


def test_a_reservation_larger_than_max_bytes_is_refused(connect, shm):
    queue = connect(shm=shm).queue("q", max_bytes=LARGE - 1)
    with pytest.raises(tb.LimitExceeded, match="max_bytes"), queue.reserve(like=block(0)):
        pass


def test_a_reservation_survives_a_broken_connection(connect, proxy, shm):
    queue = connect(proxy.address, shm=shm).queue("q", capacity=2)
    with queue.reserve(like=block(0)) as out:
        proxy.cut()
        queue.put(block(1))
        out[:] = 2
    assert [mark_of(item) for item in drain(queue)] == [1, 2]
