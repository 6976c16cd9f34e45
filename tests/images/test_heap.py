"""The pages of ragged fields against a plain list, with no sockets."""

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.core.budget import Account, Budget
from tensorbroker.core.quota import Quota
from tensorbroker.core.replay.storage import Rows, Storage, dimensions
from tensorbroker.images import codec, heap
from tensorbroker.protocol.settings import completed
from tensorbroker.wire.inference import infer

ITEM = {"a": b"", "b": "", "c": np.zeros((1, 2), np.int16)}
FORM = codec.codec_for(infer(ITEM, Limits(), axes=0, ragged_names=["c"]), None, True)


def storage_with(budget=None, **settings):
    settings, account = completed("replay", settings), Account(budget or Budget(1 << 30), "t")
    slots, slot_bytes = dimensions(FORM, settings, 0)
    account.charge(slots * slot_bytes)
    return Storage(FORM, slots, slot_bytes, settings, account), account


def rows_of(items):
    values = [value for item in items for value in item]
    blocks = np.frombuffer(b"".join(value + bytes(-len(value) % 32) for value in values), np.uint8).reshape(-1, 32)
    numbers = np.arange(len(values))
    return Rows(
        list(numbers.reshape(-1, 3, 1).swapaxes(0, 1)), [codec.Images(numbers, np.array([*map(len, values)]), blocks)]
    )


def held(storage):
    return list(zip(*FORM.expanded(*storage.export(storage.first, storage.end), np.empty), strict=True))


@pytest.mark.parametrize("seed", range(20))
def test_the_newest_values_are_kept_whole_and_come_back_after_a_restart(seed):
    rng, items = np.random.default_rng(seed), []
    settings = {"max_bytes": 30_000, **({"capacity": 12} if seed % 2 else {})}
    (storage, account), (restored, _) = storage_with(**settings), storage_with(**settings)
    storage.images.arenas[0]._cursor = heap._ADDRESSABLE - 255  # Its addresses wrap round.
    storage.images.arenas[0]._oldest = storage.images.arenas[0]._cursor >> storage.images.arenas[0]._shift
    for _ in range(80):
        sizes = rng.choice([0, 4, 32, 100, 1200], (rng.integers(1, 5), 3), p=[0.3, 0.2, 0.2, 0.2, 0.1])
        items += (new := [tuple(map(rng.bytes, row)) for row in sizes])
        storage.append(rows_of(new))
        assert held(storage) == items[storage.first :]
        assert storage.stored_bytes <= account.bytes <= 30_000
        if 0 < storage.first > storage.end - storage.slots:  # It was the bytes that evicted some.
            assert (
                sum(len(value) + -len(value) % 32 for item in items[max(storage.first - 3, 0) :] for value in item)
                > 20_000
            )
        restored.first = storage.first
        restored.append(restored.restore_images(storage.export(storage.end - len(new), storage.end)))
        assert held(restored) == held(storage)


@pytest.mark.parametrize(
    ("item", "words"), [((b"", b"\xc3", b""), "not UTF-8"), ((b"", b"", b"123456"), "does not hold whole rows")]
)
def test_a_value_that_no_learner_could_read_is_refused(item, words):
    columns, (values,) = rows_of([(b"\xff", "é".encode(), b"1234"), item])
    with pytest.raises(tb.Invalid, match=words):
        codec.check(values, FORM.groups[0], True, columns)


def test_two_items_cannot_share_a_value():
    columns, (values,) = rows_of([(b"", b"", b"")] * 2)
    with pytest.raises(tb.Invalid, match="item by item"):
        codec.check(values, FORM.groups[0], True, [columns[0][[0, 0]], *columns[1:]])


def test_a_table_that_comes_back_far_over_its_quota_has_pages_of_the_usual_size_and_does_not_grow():
    """The stats look at every page, on the loop."""
    quota = Quota(1000, "n", Budget(1 << 30), enforced=False)
    (storage, account), (usual, _) = storage_with(quota, capacity=1000), storage_with(capacity=1000)
    assert storage.images.arenas[0].page_bytes == usual.images.arenas[0].page_bytes
    rows = rows_of([(bytes(5000), b"", b"")])
    for _ in range(100):
        storage.append(storage.restore_images(rows))
    quota.enforce()
    before = account.bytes
    for _ in range(200):
        storage.append(rows)
    assert account.bytes == before and len(storage) > 80
