"""What the fuzzers found, each with the rest of its kind."""

import contextlib
import math
import sys

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.journal import clean_stop
from tensorbroker.journal.records import FILE_HEADER, Draft
from tensorbroker.journal.recovery import Recovery
from tensorbroker.net import keys
from tensorbroker.protocol import settings
from tensorbroker.wire import codec
from tests.fuzz import shapes, volumes
from tests.fuzz.actor import Actor
from tests.fuzz.saved_tables import Tables, body_of, sealed
from tests.fuzz.tape import Packed, pack
from tests.fuzz.world import World

HUGE = ["int", "f" * 5000]  # too large for a float, and for Python to print


@pytest.fixture
def ask():
    """Sends a request. Like the fuzzer, it raises if the reply says that the broker failed."""
    world, ids = World(), iter(range(100))
    world.tell(b"a", Actor("a", "shared", world).hello())
    return lambda op, **fields: world.tell(b"a", {"op": op, "id": next(ids), "name": "x", **fields})[0]


@pytest.mark.parametrize("ratio", [5e-324, 1e307, sys.float_info.max])
def test_settings_that_were_filled_in_are_accepted_again(ratio):
    chosen = settings.completed("replay", settings.checked("replay", {"capacity": 1, "samples_per_insert": ratio}))
    assert settings.completed("replay", settings.checked("replay", chosen)) == chosen


@pytest.mark.parametrize("name", ["alpha", "samples_per_insert", "slack"])
def test_a_setting_that_is_too_large_for_a_float_is_invalid(name):
    with pytest.raises(tb.Invalid, match=name):
        settings.checked("replay", {name: 10**400})


@pytest.mark.parametrize("shape", [[0, 1 << 57], [1 << 50, 0], [1 << 25, 0, 1 << 25]])
def test_an_empty_field_whose_batches_numpy_could_not_hold_is_refused(ask, shape):
    schema = Packed([["leaf", 0], [["numpy", "<c16", shape]]])
    reply = ask("replay.insert", settings=Packed({"capacity": 1}), count=1000, schema=schema, values=[[b"", 0, None]])
    assert reply["error"] == "Invalid" and "impossible shape" in reply["message"]


def test_an_empty_batch_of_large_items_still_travels():
    empty = np.empty((0, 64, 3, 1080, 1920), np.float32)
    assert codec.decode(codec.Flat(empty, Limits()).snapshot(), Limits()).shape == empty.shape


@pytest.mark.parametrize("held", [HUGE, ["list", HUGE]], ids=["overflows", "cannot be printed"])
def test_the_broker_leaves_a_sum_with_a_huge_integer_to_the_client(ask, held):
    assert ask("store.set", keys=["k"], values=[[Packed([held, []]), 0, None]])["applied"]
    assert ask("store.add", key="k", amount=0.5).keys() == {"id"}


@pytest.mark.parametrize("held", [1 << 20_000, [1 << 20_000]], ids=["overflows", "cannot be printed"])
def test_adding_a_float_to_a_huge_integer_is_invalid(client, held):
    client.store()["k"] = held
    with pytest.raises(tb.Invalid, match="'k'"):
        client.store().add("k", 0.5)


@pytest.mark.parametrize("item_id", [(1 << 64) - 1, 1e308, -1, 0.5, math.inf])
def test_a_queue_record_with_an_impossible_id_is_damage(tmp_path, item_id):
    with contextlib.ExitStack() as opened:
        files = [opened.enter_context(contextlib.closing(file)) for file in volumes.make(tmp_path)]
        file = next(file for file in files if file.path.parent.name.startswith("queue"))
        layout = pack([None, []])
        meta = {"type": "change", "set": [[item_id, None, 1]], "drop": [], "values": [[layout, 0]]}
        file.write(file.with_records(1, [volumes.draft(pack(meta), b"")]))
    with pytest.raises(tb.Error, match="damaged"):
        Recovery(file.root, World().engine, 0, salvage=False)


def test_a_note_of_a_clean_stop_with_an_infinite_size_is_ignored(tmp_path):
    record = Draft.of({"type": "stopped", "logs": [["volume", ".log", 0, math.inf]]})
    (tmp_path / clean_stop.NAME).write_bytes(FILE_HEADER + b"".join(record.encode(len(FILE_HEADER))))
    assert clean_stop.read(tmp_path) == {}


def test_a_scope_at_the_end_of_a_long_entry_is_not_overlooked(tmp_path):
    (path := tmp_path / "a.pub").write_text(f'format = 1\npublic = "{"0" * 40}"\n{"#" * (1 << 17)}\nread_only = true')
    with pytest.raises(tb.Invalid, match="not a key file"):
        keys.read_allowed(path)


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    return Tables(tmp_path_factory.mktemp("tables"))


@pytest.mark.parametrize("records", [[], [(7, b"")], [({}, b"")]], ids=["no record", "no map", "no settings"])
def test_a_saved_table_that_is_not_described_is_invalid(tables, records):
    with pytest.raises(tb.Invalid, match=r"table is (damaged|not a sound)"):
        tables.load(sealed(body_of(records)), {})


@pytest.mark.parametrize(
    ("at", "fields"),
    [
        *(
            (0, {"settings": value})
            for value in (1, {}, {"capacity": 4, "frames": 2}, {"capacity": 4, "min_size": "k"})
        ),
        *((0, {name: [0]}) for name in ("schema", "tuple_names")),
        (0, {"schema": None}),
        *((1, {name: value}) for name in ("count", "sections", "schema") for value in (0.5, "k")),
        (1, {"schema": Packed([shapes.SCHEMA[0], [["numpy", "<f8", []], shapes.SCHEMA[1][1]]])}),
    ],
)
def test_a_saved_table_with_a_wrong_field_is_invalid(tables, at, fields):
    records = [
        (meta | fields if index == at else meta, data) for index, (meta, data) in enumerate(tables.sound["plain"])
    ]
    with pytest.raises(tb.Invalid, match="table is not a sound"):
        tables.load(sealed(body_of(records)), {})


@pytest.mark.parametrize("name", ["frames", "raw", "text"])
@pytest.mark.parametrize("word", [-1, 1 << 40])
def test_any_word_of_a_saved_page_may_be_wrong(tables, name, word):
    first, (meta, data), _ = tables.sound[name]
    refusals = 0
    for at in range(0, len(data), 64):  # Each column and section starts at one of these.
        spoilt = data[:at] + word.to_bytes(8, "little", signed=True) + data[at + 8 :]
        try:
            tables.load(sealed(body_of([first, (meta, spoilt)])), {})
        except tb.Invalid as error:
            refusals += "its page does not hold" in str(error)
    assert refusals


def test_weights_whose_delta_makes_no_sense_are_still_a_resource_after_a_salvage(tmp_path):
    with contextlib.ExitStack() as opened:
        files = [opened.enter_context(contextlib.closing(file)) for file in volumes.make(tmp_path)]
        file = next(file for file in files if file.path.parent.name.startswith("weights") and len(file.records) > 5)
        delta = file.records[3]
        meta = {**delta.header, "values": [[value.layout, value.size] for value in delta.values]}
        file.write(file.with_records(3, [volumes.draft(pack(meta), bytes(delta.values[0].size))]))
    (found,) = Recovery(file.root, World().engine, 0, salvage=True).volumes
    assert "makes no sense" in found.damage[0] and not found.resource.vacant
