"""Torn tails, damage, missing files and salvage."""

import re
import struct

import pytest

import tensorbroker as tb
from tensorbroker.journal.records import FILE_HEADER, FORMAT
from tests.journal.harness import Harness, crashed, files_of, flip, held, image, records_of, recover

STORE, TABLE = ("store", "store"), ("replay", "replay")


@pytest.fixture
def three_keys(path):
    """The one file of a store that was stopped cleanly."""
    with Harness(path) as harness:
        for key in "abc":
            harness.set({key: b"\xff" * 20})
    return files_of(path, "store")[0]


@pytest.fixture
def many_files(path, small_files, monkeypatch):
    """A store and a table of 12 entries, each in a file of its own."""
    monkeypatch.setattr("tensorbroker.journal.log.LARGEST_FILE", 2048)
    with Harness(path) as harness:
        for n in range(12):
            harness.set({f"k{n}": b"\xff" * 2000})
            harness.insert(n, n + 1, [n + 1], width=600, capacity=12, alpha=1.0)


def keys_in(path, **options):
    return "".join(held(recover(path, **options)[0]).get(STORE, ""))


def test_a_file_cut_at_any_byte_keeps_its_whole_records_and_reports_the_rest(path, three_keys):
    crashed(path)
    whole, changes = three_keys.read_bytes(), records_of(three_keys, "change")
    starts = [0, *(record.offset for record in records_of(three_keys, "begin", "change", "stop"))]
    for size in range(1, len(whole)):
        three_keys.write_bytes(whole[:size])
        engine, recovery = recover(path)
        assert "".join(held(engine).get(STORE, "")) == "abc"[: sum(r.offset + r.size <= size for r in changes)]
        start = max(offset for offset in starts if offset <= size)
        report = f"{three_keys} has a torn tail of {size - start} bytes at offset {start}"
        assert recovery.torn == ([report] if size > start else [])


@pytest.mark.parametrize("filler", [b"", bytes(5000)], ids=["cut", "zeroed"])
@pytest.mark.parametrize("where", ["file header", "begin", "head", "map", "value", "checksum"])
def test_a_torn_tail_is_cut_and_logged_once_and_the_log_goes_on(path, three_keys, caplog, where, filler):
    crashed(path)
    last = records_of(three_keys, "change")[-1]
    end = last.offset + last.size
    sizes = {"file header": 5, "begin": 50, "head": last.offset + 9, "map": last.offset + 30, "value": end - 12}
    three_keys.write_bytes(three_keys.read_bytes()[: sizes.get(where, end - 3)] + filler)
    for key in "de":
        with Harness(path) as harness:
            harness.set({key: 1})
    assert keys_in(path) == ("de" if where in ("file header", "begin") else "abde")
    (message,) = caplog.messages
    assert message.startswith(f"{three_keys} has a torn tail")


def test_priorities_of_items_that_were_cut_do_not_fall_on_their_successors(path):
    with Harness(path) as harness:
        harness.insert(0, 1, [1], capacity=9, alpha=1.0)
        harness.insert(1, 2, [1])
        harness.update([0, 1], [5, 5])
    crashed(path)
    (file,) = files_of(path, "replay")
    file.write_bytes(file.read_bytes()[: records_of(file, "rows")[1].offset + 1])
    with Harness(path) as harness:
        harness.insert(7, 8, [2])
    assert held(recover(path)[0])[TABLE] == [(0, 5), (7, 2)]


def test_a_record_inside_a_torn_value_is_not_taken_for_one_of_the_logs(path, three_keys):
    with Harness(path) as harness:
        harness.set({"d": three_keys.read_bytes()})
    crashed(path)
    last = records_of(three_keys, "change")[-1]
    three_keys.write_bytes(three_keys.read_bytes()[: last.offset + last.size])
    flip(three_keys, last.offset)
    assert keys_in(path) == "abc"


def test_damage_to_any_byte_names_the_file_and_the_records_offset(path, three_keys):
    starts = [0, *(record.offset for record in records_of(three_keys, "begin", "change", "stop"))]
    for offset in {*range(starts[-1])} - {12, 13, 14, 15}:  # those are the format's number
        flip(three_keys, offset)
        start = max(start for start in starts if start <= offset)
        with pytest.raises(tb.Error, match=re.escape(f"{three_keys} is damaged at offset {start}:")):
            recover(path)
        flip(three_keys, offset)


def test_a_file_that_something_else_overwrote_is_damage_and_no_torn_tail(path, three_keys):
    three_keys.write_bytes(b"something else entirely" * 9)
    with pytest.raises(tb.Error, match="is damaged at offset 0"):
        recover(path)


@pytest.mark.parametrize("kind", ["store", "replay"])
@pytest.mark.parametrize("position", [0, 5, -1])
def test_a_missing_file_is_named(path, many_files, kind, position):
    lost = files_of(path, kind)[position]
    lost.unlink()
    with pytest.raises(tb.Error, match=re.escape(str(lost)) + ".*missing"):
        recover(path)


@pytest.mark.parametrize("suffix", [".log", ".pri"])
def test_a_table_that_lacks_one_of_its_logs_is_damaged(path, many_files, suffix):
    for file in files_of(path, "replay", suffix):
        file.unlink()
    with pytest.raises(tb.Error, match=re.escape(suffix) + ".*missing"):
        recover(path)


@pytest.mark.parametrize("extra", [0, 10], ids=["between records", "within one"])
def test_only_the_newest_file_may_end_early(path, many_files, extra):
    file = files_of(path, "store")[3]
    (record,) = records_of(file, "change")
    file.write_bytes(file.read_bytes()[: record.offset + extra])
    with pytest.raises(tb.Error, match=re.escape(f"{file} is damaged at offset {record.offset}")):
        recover(path)


@pytest.mark.parametrize(("lost", "kept"), [(0, "abc"), (1, "bc"), (2, "ac"), (3, "ab")])
def test_salvage_keeps_all_but_the_damaged_record_and_sets_the_original_aside(path, three_keys, caplog, lost, kept):
    with Harness(path):  # a second `begin`, so that the first may go
        pass
    record = records_of(three_keys, "begin", "change")[lost]
    flip(three_keys, record.offset + 25)
    original = three_keys.read_bytes()
    with Harness(path, salvage=True) as harness:
        harness.set({"d": 1})
    assert keys_in(path) == kept + "d"
    assert (path / "damaged" / three_keys.relative_to(path)).read_bytes() == original
    assert f"{three_keys} is damaged at offset {record.offset}" in caplog.text


def test_a_volume_that_nothing_identifies_is_set_aside_whole(path, three_keys):
    flip(three_keys, 40)
    with Harness(path, salvage=True):
        pass
    assert keys_in(path) == ""
    assert (path / "damaged" / three_keys.relative_to(path)).exists()


@pytest.mark.parametrize("lost", [0, 5, 11])
def test_a_salvaged_table_keeps_its_other_items_with_their_priorities_under_new_ids(path, many_files, lost):
    with Harness(path) as harness:
        harness.update([4, 5, 6], [40, 50, 60])
        old_ids = harness.resource("replay").origin
    files_of(path, "replay")[lost].unlink()
    with Harness(path, salvage=True) as harness:
        assert harness.resource("replay").origin > old_ids + 12
    expected = [(n, 10 * n if n in (4, 5, 6) else n + 1) for n in range(12) if n != lost]
    assert held(recover(path)[0])[TABLE] == expected


def test_salvage_leaves_sound_volumes_as_they_are(path, three_keys):
    with Harness(path, salvage=True):
        pass
    assert files_of(path, "store") == [three_keys]
    assert not (path / "damaged").exists()


def test_a_broker_refuses_damage_and_changes_nothing_until_told_to_salvage(path, three_keys, site, connect, capfd):
    with Harness(path) as harness:
        harness.put("item")
    (queue_file,) = files_of(path, "queue")
    queue_file.write_bytes(queue_file.read_bytes()[:-1])  # not even this is cut
    record = records_of(three_keys, "change")[1]
    flip(three_keys, record.offset + 30)
    before = image(path)
    with pytest.raises(tb.Error, match=re.escape(f"{three_keys} is damaged at offset {record.offset}") + ".*--salvage"):
        site.start()
    assert image(path) == before

    site.start(salvage=True)
    client = connect(site.address, namespace="n")
    assert (list(client.store("store")), client.queue("queue").pop()) == (["a", "c"], "item")
    logged = capfd.readouterr().err
    assert f"{queue_file} has a torn tail" in logged
    assert f"{three_keys} is damaged" in logged


@pytest.mark.parametrize("newer", ["folder", "file"])
def test_a_newer_format_is_refused_untouched_even_by_salvage(path, three_keys, site, newer):
    if newer == "folder":
        (path / "FORMAT").write_text(f"tensorbroker {FORMAT + 1}\n")
    else:
        rest = three_keys.read_bytes()[len(FILE_HEADER) :]
        three_keys.write_bytes(b"tensorbroker" + struct.pack("<I", FORMAT + 1) + rest)
    before = image(path)
    with pytest.raises(tb.Error, match=f"is of format {FORMAT + 1}, and this release reads up to {FORMAT}"):
        site.start(salvage=True)
    assert image(path) == before
