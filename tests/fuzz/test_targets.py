"""The fuzzers' targets on seeded random inputs, without atheris; and that each notices a fault that is put in."""

import contextlib
import importlib.util
import random
from pathlib import Path

import pytest

from tensorbroker._errors import Invalid
from tensorbroker.core.budget import Budget
from tensorbroker.core.store import Store
from tensorbroker.journal import records
from tensorbroker.protocol.operations import OPERATIONS
from tensorbroker.wire import layout
from tests.fuzz import files, journal, requests, wire
from tests.helpers import start_python


def fuzz(module, folder, runs):
    generator = random.Random(1)
    with contextlib.closing(module.Target(folder)) as target:
        for _ in range(runs):
            target.feed(generator.randbytes(generator.randrange(2, 48)))
    return target


def test_every_decoder_both_accepts_and_refuses(tmp_path):
    assert len(fuzz(wire, tmp_path, 5000).outcomes) == 2 * len(wire.DECODERS)


def test_the_requests_reach_every_operation(tmp_path):
    served = fuzz(requests, tmp_path, 9000).served
    assert {op for op in OPERATIONS if not served[op]} == {"store.share"}  # which needs shared memory
    gets = (f"queue.get {field}" for field in ("runs", "batches", "ack", "max_wait", "waiting"))
    weights = "weights.publish base", *(f"weights.fetch {field}" for field in ("base", "stream", "only"))
    assert [each for each in ("queue.put runs", "waiting", *gets, *weights) if not served[each]] == []
    inserts = (f"replay.insert {field}" for field in ("heaviest", "steps", "unpaced", "apart", "continues"))
    hellos = (f"hello {field}" for field in ("since", "shard", "keys", "relay"))
    others = "replay.open tuple_names", "store.get cache", "store.list entries", "broker.backup part"
    assert [each for each in (*inserts, *hellos, *others) if not served[each]] == []


def test_the_journal_is_scanned_recovered_salvaged_and_refused(tmp_path):
    assert len(fuzz(journal, tmp_path, 3000).outcomes) == 5


def test_the_journal_has_records_of_every_later_feature(tmp_path):
    with contextlib.closing(journal.Target(tmp_path)) as target:
        headers = [record.header for file in target._files for record in file.records]
    assert {"backup", "leaps", "tuple_names", "unpaced", "fields"} <= {
        key for each in headers for key in each if each[key]
    }


def test_tables_and_entries_are_both_accepted_and_refused(tmp_path):
    outcomes = fuzz(files, tmp_path, 800).outcomes
    assert all(outcomes[f"table {end}"] > 50 for end in ("loaded", "refused"))
    assert all(outcomes[f"entry {end}"] for end in ("scoped", "full", "refused"))


def test_a_layout_that_is_not_checked_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(layout, "check_tagged", lambda *_: None)
    monkeypatch.setattr(layout, "_parse_cached", layout._parse)
    with pytest.raises((LookupError, TypeError, ValueError, AssertionError)):
        fuzz(wire, tmp_path, 5000)


def _crash(store, *_):
    raise KeyError


def _change_and_refuse(store, *_):
    store.entries.clear()
    raise Invalid("no")


def _never_give_back(budget, size, kind, **_):
    budget.used += max(size, 0)


@pytest.mark.parametrize(
    ("owner", "method", "fault", "finding"),
    [
        (Store, "on_remove", _crash, "the broker failed"),
        (Store, "on_remove", _change_and_refuse, "by a message that was refused"),
        (Budget, "charge", _never_give_back, "still counted"),
    ],
)
def test_a_faulty_handler_is_noticed(tmp_path, monkeypatch, owner, method, fault, finding):
    monkeypatch.setattr(owner, method, fault)
    target, generator = requests.Target(tmp_path), random.Random(1)
    with pytest.raises(AssertionError, match=finding):
        for _ in range(8000):
            target.feed(generator.randbytes(32))


def test_a_checksum_that_is_not_checked_is_noticed(tmp_path, monkeypatch):
    class Constant:
        def __init__(self, *_):
            self.update, self.digest = len, lambda: bytes(8)

    monkeypatch.setattr(records.xxhash, "xxh3_64", Constant)
    with pytest.raises(AssertionError, match="damage passed"):
        fuzz(journal, tmp_path, 3000)


@pytest.mark.system
@pytest.mark.skipif(not importlib.util.find_spec("atheris"), reason="needs atheris")
def test_the_command_runs_each_target_and_reports(tmp_path):
    with start_python("-m", "tests.fuzz", "--runs", 2000, "--out", tmp_path, cwd=Path(__file__).parents[2]) as process:
        stdout, stderr = process.communicate()
    assert process.returncode == 0, stdout + stderr
    assert stdout.count("2,000 runs") == stdout.count("MB at the end") == 4
