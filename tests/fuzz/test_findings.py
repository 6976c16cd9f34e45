"""What the fuzzers found, each with the rest of its kind."""

import contextlib
import math
import sys

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.journal.recovery import Recovery
from tensorbroker.protocol import settings
from tensorbroker.wire import codec
from tests.fuzz import volumes
from tests.fuzz.actor import Actor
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
        (file,) = (file for file in files if file.path.parent.name.startswith("queue"))
        layout = pack([None, []])
        meta = {"type": "change", "set": [[item_id, None, 1]], "drop": [], "values": [[layout, 0]]}
        file.write(file.with_records(1, [volumes.draft(pack(meta), b"")]))
    with pytest.raises(tb.Error, match="damaged"):
        Recovery(file.root, World().engine, 0, salvage=False)
