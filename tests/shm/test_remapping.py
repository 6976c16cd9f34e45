"""A consumer uses a segment's private mapping again, unless it wrote to it."""

import sys

import numpy as np
import pytest

from tensorbroker import _posix
from tests.helpers import in_child

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")

SIZE = 1 << 18


def _stream(connect, scribble):
    """Passes items through a few recycled segments, and checks each one whole."""
    producer, consumer = connect().queue("q", capacity=1), connect().queue("q")
    for step in range(12):
        producer.put(np.full(SIZE, step))
        item = consumer.pop()
        assert (item == step).all()
        if scribble(step):
            item[step * 20_001] = -1
        del item
        len(consumer)  # which carries the release


def test_items_that_are_only_read_need_few_mappings(connect, monkeypatch):
    mapped, map_file = [], _posix.map_file
    monkeypatch.setattr(_posix, "map_file", lambda path, **how: mapped.append((path, *how)) or map_file(path, **how))
    _stream(connect, lambda step: False)
    assert len(mapped) == len(set(mapped)) < 12


def test_what_a_consumer_wrote_never_shows_in_a_later_item(connect):
    _stream(connect, lambda step: step % 3)


@pytest.mark.parametrize("answer", [bytes, lambda size: b"", OSError], ids=["zeros", "nothing", "an error"])
def test_a_page_map_that_does_not_work_is_not_trusted(connect, monkeypatch, answer):
    def page_flags(address, size):
        if answer is OSError:
            raise OSError("no such file")
        return answer(-(-size // 4096) * 8)

    monkeypatch.setattr(_posix, "page_flags", page_flags)
    _stream(connect, lambda step: True)


def test_a_write_that_a_forked_child_shares_never_shows_in_a_later_read(connect):
    store = connect().store()
    store["k"] = np.zeros(SIZE)
    written, read = store["k"], store["k"]
    written[5] = 1
    assert in_child(lambda: (written[5], read[5], store["k"][5])) == (1, 0, 0)
    written = read = None
    assert not any(each.any() for each in [store["k"] for _ in range(3)])


def test_a_held_result_keeps_its_mapping_to_itself(connect):
    store = connect().store()
    store["k"] = np.zeros(SIZE)
    assert not store["k"].any()  # which leaves a mapping to be used again
    view, other = store["k"][1:], store["k"]
    other[:] = 1
    assert not view.any()
