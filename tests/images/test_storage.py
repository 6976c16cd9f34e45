"""The deduplicator and the table's frame store, with no I/O, against a plain list of items."""

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.core.budget import Account, Budget
from tensorbroker.core.replay.storage import Rows, Storage, dimensions
from tensorbroker.images import codec as image_codec, dedup
from tensorbroker.images.dedup import Deduplicator
from tensorbroker.images.store import UnknownImage
from tensorbroker.protocol.settings import completed
from tensorbroker.wire.inference import infer
from tensorbroker.wire.value import Value, padding


class Table:
    """The two ends of a table of frames, joined by function calls, and every item that it was ever given."""

    def __init__(self, shapes, max_memory=1 << 30, **settings):
        self.settings = completed("replay", {"frames": dict.fromkeys(shapes, 1), **settings})
        self.account = Account(Budget(max_memory), "the table")
        like = {name: np.zeros(shape, np.uint8) for name, shape in shapes.items()}
        fields = infer(like, Limits(), axes=0)
        form = image_codec.codec_for(fields, self.settings["frames"], self.settings["compress"])
        slots, slot_bytes = dimensions(form, self.settings, 0)
        self.storage = Storage(form, slots, slot_bytes, self.settings, self.account)
        self.account.charge(slots * slot_bytes)
        self.writer, self.items, self.resends = Deduplicator(), [], 0

    @property
    def bytes(self):
        return self.account.bytes

    def insert(self, *columns, writer=None):
        writer, count = writer or self.writer, len(columns[0])
        encoded = writer.encode(self.storage.codec, columns)
        try:
            self._append(encoded, False, count, writer)
        except UnknownImage:
            self.resends += 1
            self._append(encoded, True, count, writer)
        self.items += [[column[row].tobytes() for column in columns] for row in range(count)]

    def _append(self, encoded, whole, count, writer):
        form, sections = self.storage.codec, dedup.sections([encoded], whole=whole)
        parts = encoded.columns + sections
        last = max(index for index, part in enumerate(parts) if part)
        data = b"".join(part + padding(len(part)) for part in parts[:last]) + parts[last]
        sizes = list(map(len, sections))
        columns, groups = form.split(Value(b"", len(data), [data]), form.columns, count, sizes)
        for images, group in zip(groups, form.groups, strict=True):
            image_codec.check(images, group, form.compress, columns)
        self.storage.append(Rows(columns, groups), writer, encoded.floor)

    def check(self):
        storage = self.storage
        slots = np.arange(storage.first, storage.end) % storage.ring.slots
        if storage.codec.compress:
            outs = storage.codec.expanded(*storage.rows(slots), np.empty)
        else:
            outs = [np.empty((len(slots), *column.shape), np.uint8) for column in storage.schema.columns]
            storage.gather(slots, outs)
        assert [[out[row].tobytes() for out in outs] for row in range(len(slots))] == self.items[storage.first :]
        assert 0 < storage.stored_bytes <= self.bytes <= (self.settings["max_bytes"] or self.account.budget.limit)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def noise(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


def film(rng, seen, count, shape):
    """Stacks of frames that are new, recent or ancient, and that compress well, somewhat or not at all."""
    novelty, images = rng.choice([0, 0.2, 1]), []
    for _ in range(count * shape[0]):
        if not seen or rng.random() < novelty:
            seen.append(noise(rng, shape[1]))
            seen[-1][rng.integers(2 * shape[1]) :] = 0
        images.append(seen[-1 - rng.integers(min(len(seen), rng.choice([1, 8, 1000])))])
    return np.reshape(images, (count, *shape))


@pytest.mark.parametrize("seed", range(36))
def test_a_table_holds_exactly_its_newest_items_whatever_its_writers_do(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(dedup, "_IMAGES", rng.choice([4, 256]))
    if seed % 4 == 0:
        monkeypatch.setattr(dedup, "fingerprint", lambda frame: frame[0] % 5)
    size = int(rng.choice([7, 64, 300]))
    shapes = {"a": (3, size), "b": (2, size), "c": (1, int(rng.choice([size, 1, 500])))}
    room = 40 * sum(count * (size + 40) for count, size in shapes.values())
    bound = [{"capacity": int(rng.integers(1, 40))}, {"max_bytes": room}, {"capacity": 60, "max_memory": room}]
    table = Table(shapes, compress=seed % 5 > 0, **bound[seed % 3])
    writers, seen = [Deduplicator() for _ in range(3)], {}
    for _ in range(100):
        writer, count = writers[rng.choice(3, p=[0.7, 0.25, 0.05])], int(rng.integers(1, 6))
        columns = [film(rng, seen.setdefault(shape[1], []), count, shape) for shape in shapes.values()]
        if (accident := rng.random()) < 0.03:  # the message is never sent
            writer.encode(table.storage.codec, columns)
            continue
        if accident < 0.06:
            table.storage.images.writers.pop(writer, None)
        table.insert(*columns, writer=writer)
        table.check()
        if seed % 3 == 0:
            assert len(table.storage) == min(len(table.items), table.settings["capacity"])
    assert table.storage.first > 0


def test_a_stuck_environment_does_not_pin_the_frames_that_came_after_its_own(rng):
    table, stuck, still = Table({"a": (1, 1000)}, capacity=100), Deduplicator(), noise(rng, 1, 1, 1000)
    for _ in range(300):
        table.insert(still, writer=stuck)
        table.insert(noise(rng, 9, 1, 1000))
    table.check()
    assert (len(table.storage), table.resends) == (100, 0)
    assert table.bytes < 130_000  # of 2.7 MB that passed through


def test_frames_are_freed_with_their_last_item(rng):
    table = Table({"a": (1, 1000)}, capacity=100)
    table.insert(noise(rng, 100, 1, 1000))
    assert table.storage.stored_bytes > 100_000
    table.insert(np.zeros((100, 1, 1000), np.uint8))
    assert table.storage.stored_bytes < 6000


def test_an_insert_far_above_the_capacity_stores_only_the_frames_of_its_last_items(rng):
    table = Table({"a": (1, 32)}, capacity=10)
    for _ in range(2):
        table.insert(noise(rng, 10_000, 1, 32))
        table.check()
    assert len(table.storage) == 10
    assert table.bytes < 2000


def test_an_insert_whose_old_frames_pin_every_page_brings_its_own_copies(rng):
    table = Table({"a": (1, 32)}, capacity=200, max_bytes=1600 + 64 * 32, compress=False)
    images = noise(rng, 60, 1, 32)
    table.insert(images)
    table.insert(np.concatenate([images[::3], noise(rng, 20, 1, 32)]))
    table.check()
    assert table.resends == 1


def test_a_table_with_room_for_one_frame_replaces_it(rng):
    table = Table({"a": (1, 1024)}, max_bytes=1500, capacity=1)
    for _ in range(3):
        table.insert(noise(rng, 1, 1, 1024) * (np.arange(1024) < 600))
        table.check()


def test_a_field_that_was_blank_while_another_filled_the_table_still_finds_room(rng):
    table = Table({"a": (1, 1000), "b": (1, 2000)}, max_bytes=300_000)
    for blank in True, False:
        for _ in range(40):
            table.insert(noise(rng, 12, 1, 1000), noise(rng, 12, 1, 2000) * (not blank))
    table.check()
    assert len(table.storage) >= 24


def test_an_insert_that_cannot_fit_changes_nothing(rng):
    table = Table({"a": (1, 1000)}, max_bytes=20_000)
    table.insert(noise(rng, 5, 1, 1000))
    with pytest.raises(tb.LimitExceeded, match="max_bytes 20,000"):
        table.insert(noise(rng, 30, 1, 1000))
    table.check()
    assert len(table.storage) == 5


def test_neither_end_remembers_more_and_more_frames(rng):
    table = Table({"a": (1, 16)}, capacity=100_000)
    for _ in range(200):
        table.insert(noise(rng, 50, 1, 16))
    (history,) = table.storage.images.writers[table.writer]
    assert history.shape[1] <= 1000
    assert sum(map(len, table.writer._known.values())) <= 1000
