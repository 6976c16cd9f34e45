"""Reading a table through."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker.protocol.settings import SHARD_SHIFT
from tests.client.replay.helpers import one_broker, total
from tests.episodes import steps
from tests.helpers import numbered

WIDE = 100_000  # Ten such items make a page.


def joined(parts, field="n"):
    return [value for part in parts for value in part.data[field].tolist()]


@pytest.mark.parametrize("inserted", [0, 7, 40, 95])
def test_every_item_comes_once_and_oldest_first_on_each_broker(connect, shm, inserted):
    replay = connect(shm=shm).replay("t", capacity=40, alpha=0.5, samples_per_insert=1, slack=1000)
    for n in range(inserted):
        replay.insert(numbered(n, n + 1, WIDE))
    parts = list(replay.scan(12))
    ids, numbers = [id for part in parts for id in part.ids.tolist()], joined(parts)
    assert [len(part.ids) for part in parts[:-1]] == [12] * (len(parts) - 1)
    assert (len(set(numbers)), len(numbers), ids) == (min(inserted, 40), min(inserted, 40), sorted(ids))
    assert numbers == [n for _, n in sorted(zip(np.array(ids, int) >> SHARD_SHIFT, numbers, strict=True))]
    assert all((part.data["obs"] == part.data["n"][:, None]).all() for part in parts)
    assert total(replay, "samples") == 0


@one_broker
def test_a_ring_that_is_being_overwritten_gives_no_item_twice_and_nothing_new(client):
    replay, seen = client.replay("t", capacity=40), []
    replay.insert(numbered(0, 40, WIDE))
    parts = replay.scan(5)
    replay.insert(numbered(40, 42, WIDE))
    replay.flush()
    for turn, part in enumerate(parts):
        seen += joined([part])
        replay.insert(numbered(42 + 9 * turn, 51 + 9 * turn, WIDE))
        replay.flush()
    assert (seen[0], seen) == (2, sorted(set(seen)))
    assert len(seen) < seen[-1] < 40


def test_a_table_of_windows_gives_single_steps_even_after_the_run(client):
    replay = client.replay("t", capacity=100, length=4)
    replay.stream().extend({name: torch.from_numpy(column) for name, column in steps(range(6)).items()})
    client.finish()
    (part,) = replay.scan(100)
    assert (joined([part]), part.data["obs"].shape, type(part.ids)) == (list(range(6)), (6, 3), torch.Tensor)


@pytest.mark.parametrize("remade", [False, True])
def test_a_table_that_is_removed_meanwhile_raises(client, remade):
    client.replay("t", capacity=100).insert(numbered(0, 2))
    parts = client.replay("t").scan(1)
    client.replay("t").delete()
    if remade:
        client.replay("t", capacity=100).insert(numbered(0, 2))
    with pytest.raises(tb.Finished, match="removed while it was being read"):
        list(parts)


def test_a_scan_waits_for_the_table_and_checks_its_size_at_once(client):
    with pytest.raises(tb.Timeout, match="nobody has created"):
        client.replay("t").scan(1, timeout=0)
    with pytest.raises(tb.Invalid, match="batch size"):
        client.replay("t").scan(0)
