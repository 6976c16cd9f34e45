"""Saving a table to a file, and loading it."""

import os
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker.client.replay import saving
from tests.client.replay.helpers import one_broker, total
from tests.episodes import Model, all_windows, sliding, steps, windows_in
from tests.helpers import PATIENCE, contents, in_thread, numbered, posix_only, start_script, stats_of, until_waiting

FORMAT_1 = Path(__file__).with_name("format-1.tbt")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "table.tbt"


@pytest.fixture
def saved(client, path):
    (replay := client.replay("saved", capacity=100)).insert(numbered(0, 20))
    replay.save(path)
    return path


def chances(replay):
    sample = replay.sample(500)
    return dict(zip(sample.data["n"].reshape(500, -1)[:, 0].tolist(), sample.probabilities.tolist(), strict=True))


def test_a_table_comes_back_with_its_settings_fields_and_priorities(connect, shm, path):
    client = connect(shm=shm)
    replay = client.replay("t", capacity=10, alpha=0.5, min_size=2, ragged=["tokens"], seed=3)
    batch = {"n": torch.arange(3), "deep": [{7: torch.ones(3, 2).bfloat16()}], "text": ["a", "", "é"]}
    replay.insert({**batch, "tokens": [np.arange(n) for n in range(3)]}, priorities=[1, 4, 25])
    replay.save(str(path))
    (loaded := client.replay("loaded")).load(path)
    assert loaded.settings == replay.settings
    assert chances(loaded) == pytest.approx({0: 1 / 8, 1: 2 / 8, 2: 5 / 8})
    sample = loaded.sample(20)
    data, n = sample.data, sample.data["n"].tolist()
    assert (data["text"], list(map(len, data["tokens"]))) == ([batch["text"][each] for each in n], n)
    assert data["deep"][0][7].dtype == torch.bfloat16
    assert not set(sample.ids.tolist()) & set(replay.sample(20).ids.tolist())
    assert [each.name for each in path.parent.iterdir()] == [path.name]


def test_the_handles_settings_go_before_the_files(client, saved):
    (loaded := client.replay("t", alpha=1, min_size=20)).load(saved)
    assert loaded.settings.items() >= {"capacity": 100, "alpha": 1, "min_size": 20}.items()
    loaded.load(saved)
    assert chances(loaded) == pytest.approx(dict.fromkeys(range(20), 1 / 40))


@one_broker
def test_a_smaller_table_keeps_the_newest(client, saved):
    (loaded := client.replay("t", capacity=5)).load(saved)
    assert contents(loaded) == list(range(15, 20))


@pytest.mark.parametrize("user", [None, "this client", "another"])
def test_a_handle_with_a_capacity_takes_the_files_other_settings_unless_its_table_is_in_use(connect, path, user):
    client = connect()
    replay = client.replay("saved", capacity=100, length=2, alpha=1, min_size=50)
    replay.stream().extend(steps(range(10)))
    replay.save(path)
    loaded = client.replay("t", capacity=40, alpha=0.5)
    if user:
        len(loaded if user == "this client" else connect().replay("t"))
    loaded.load(path)
    own = {"capacity": 40, "alpha": 0.5, "length": None if user else 2, "min_size": 1 if user else 40}
    assert ({name: loaded.settings.get(name) for name in own}, len(loaded)) == (own, 10)


def test_an_empty_table_is_its_settings(client, path):
    client.replay("t", capacity=8, length=2).save(path)
    (loaded := client.replay("loaded")).load(path)
    assert (len(loaded), loaded.settings["length"]) == (0, 2)


@pytest.mark.parametrize("cut", [{}, {"length": 2}, {"length": 5, "stride": 1, "pad": False}], ids=str)
def test_episodes_are_kept_and_cut_by_the_new_length(client, backend, path, monkeypatch, cut):
    monkeypatch.setattr(saving, "_PAGE_BYTES", 700)
    settings = {"capacity": 50 if backend == "one broker" else 400, "length": 3, "stride": 2, "pad": True, "alpha": 1}
    replay, model = client.replay("t", **settings), Model(**settings | cut)
    last = np.random.default_rng(0).random((40, 3)) < 0.1
    replay.stream(3).extend(steps([[model.add(env, row[env]) for env in range(3)] for row in last]), last)
    replay.save(path)
    (loaded := client.replay("loaded", **cut)).load(path)
    assert all_windows(loaded) == model.windows()


def test_loaded_episodes_join_neither_each_other_nor_their_stream(client, path):
    replay = client.replay("t", capacity=100, length=2)
    (stream := replay.stream()).add(steps(0))
    replay.save(path)
    replay.load(path)
    stream.add(steps(1))
    replay.save(path)
    assert (len(replay), all_windows(replay)) == (3, {(0, 1)})


def test_windows_keep_their_priorities_and_a_table_of_items_takes_their_steps(client, path):
    replay = client.replay("t", capacity=100, length=2, alpha=1)
    (stream := replay.stream()).extend(steps([0, 1]), priorities=[1, 3])
    stream.add(steps(2))
    replay.save(path)
    assert len(client.replay("items", capacity=100, alpha=1)) == 0
    for name in "windows", "items":
        client.replay(name).load(path)
    assert chances(client.replay("windows")) == {0: 0.25, 1: 0.75}
    assert chances(client.replay("items")).keys() == {0, 1, 2}


@pytest.mark.parametrize("frames", [{}, {"capacity": 1000}], ids=["as saved", "whole"])
def test_frames_are_stored_once_in_the_file_and_after_it(client, path, frames):
    films = np.random.default_rng(0).integers(256, size=(53, 8, 32, 32), dtype=np.uint8)
    replay = client.replay("t", capacity=1000, frames={"obs": 2}, length=1)
    with replay.stream(8) as stream:
        for n in range(50):
            stream.add({"n": np.arange(8) + 8 * n, "obs": films[n : n + 4].swapaxes(0, 1)})
    replay.save(path)
    assert not frames or len(client.replay("loaded", **frames)) == 0
    (loaded := client.replay("loaded")).load(path)
    (part,) = loaded.scan(400)
    times, envs = np.divmod(part.data["n"], 8)
    np.testing.assert_array_equal(part.data["obs"], films[times[:, None] + np.arange(4), envs[:, None]])
    assert path.stat().st_size < 1.2 * films.nbytes
    assert (total(loaded, "stored_bytes") < 1.2 * films.nbytes) == (not frames)


@one_broker
def test_steps_that_are_evicted_during_a_save_leave_a_break(client, path, monkeypatch):
    replay = client.replay("t", capacity=30, length=3)
    (stream := replay.stream()).extend(steps(range(30)))

    def overwrite(done):
        if done == 10:
            stream.extend(steps(range(30, 45)))
            replay.flush()

    with monkeypatch.context() as patch:
        patch.setattr(saving, "_PAGE_BYTES", 650)
        patch.setattr(saving, "_progress", lambda *_: saving.contextlib.nullcontext(overwrite))
        replay.save(path)
    (loaded := client.replay("loaded")).load(path)
    assert all_windows(loaded) == sliding(0, 10, 3) | sliding(15, 30, 3)


@one_broker
def test_a_save_that_fails_leaves_the_old_file(client, saved, monkeypatch):
    before, replay = saved.read_bytes(), client.replay("saved")
    monkeypatch.setattr(saving, "_PAGE_BYTES", 100)
    monkeypatch.setattr(saving, "_progress", lambda *_: saving.contextlib.nullcontext(lambda _: replay.delete()))
    with pytest.raises(tb.Finished):
        replay.save(saved)
    assert (saved.read_bytes(), list(saved.parent.iterdir())) == (before, [saved])


@one_broker
def test_a_missing_file_or_folder_is_named(client, tmp_path):
    replay = client.replay("t", capacity=1)
    for call in replay.save, replay.load:
        with pytest.raises(FileNotFoundError, match=r"nowhere.table'$"):
            call(tmp_path / "nowhere" / "table")


@one_broker
def test_damage_anywhere_is_refused_before_anything_is_added(client, saved):
    whole, replay = saved.read_bytes(), client.replay("t")
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    for data in *flipped, *(whole[:at] for at in range(0, len(whole), 13)), whole[:-1], whole + b"\0":
        saved.write_bytes(data)
        with pytest.raises(tb.Invalid, match=r"table\.tbt is .*(damaged|of format)"):
            replay.load(saved)
    saved.write_bytes(whole[:18] + struct.pack("<I", 2) + whole[22:])
    with pytest.raises(tb.Invalid, match="of format 2, and this release reads up to 1"):
        replay.load(saved)
    assert stats_of(replay) == {}


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"like": {"n": 0.0, "obs": np.zeros(3, "f")}}, "'n' has dtype int64"), ({"length": 2}, "table with no length")],
)
def test_a_file_that_does_not_fit_is_refused(client, saved, settings, words):
    replay = client.replay("t", capacity=10, **settings)
    with pytest.raises(tb.Invalid, match=f"does not fit replay 't': .*{words}"):
        replay.load(saved)
    assert len(replay) == 0


def test_a_file_that_is_refused_gives_no_table_its_settings(client, path):
    (source := client.replay("source", capacity=10, alpha=1)).insert(numbered(0, 2))
    source.save(path)
    for replay in client.replay("t", capacity=10, like={"other": 0}), client.replay("absent", length=2):
        with pytest.raises(tb.Invalid, match="does not fit"):
            replay.load(path)
    assert (client.replay("t").settings["alpha"], stats_of(replay)) == (0, {})


@posix_only
@one_broker
def test_a_save_keeps_the_mode_of_the_file_that_it_replaces(client, saved):
    saved.chmod(0o600)
    client.replay("saved").save(saved)
    assert saved.stat().st_mode & 0o777 == 0o600


def test_a_load_blocks_neither_the_loader_nor_the_actors(connect, path):
    (source := connect().replay("source", capacity=100_000)).insert(numbered(0, 100_000))
    source.save(path)
    replay = connect().replay("t", capacity=200_000, min_size=1000, samples_per_insert=4, slack=100)
    in_thread(replay.load, path).result(PATIENCE)
    (actor := connect().replay("t")).insert(numbered(0, 10))
    actor.flush(timeout=PATIENCE)
    assert (len(replay), total(replay, "balance")) == (100_010, 40)


@one_broker
def test_a_load_passes_the_loaders_own_inserts_that_the_limiter_holds(client, saved):
    replay = client.replay("t", capacity=100, samples_per_insert=1, slack=0)
    for _ in range(4):
        replay.insert(numbered(0, 10))
    until_waiting(replay)
    replay.load(saved, timeout=PATIENCE)
    assert len(replay) == 30


@one_broker
def test_format_1_opens_whole(client):
    (replay := client.replay("t")).load(FORMAT_1)
    settings = {"capacity": 10, "alpha": 1, "length": 3, "stride": 2, "pad": True, "frames": {"image": 2}}
    assert replay.settings.items() >= settings.items()
    sample = replay.sample(300)
    chances = dict(zip(windows_in(sample), sample.probabilities * 18, strict=True))
    assert chances == pytest.approx({(2, 3, 4): 3, (4, 5, 6): 5, (6, -1, -1): 7, (7, 8, 9): 2, (9, 10, 11): 1})
    (part,) = replay.scan(10)
    assert (part.data["text"], list(map(len, part.data["tokens"]))) == (
        [f"é{n}" for n in range(2, 12)],
        [*range(2, 12)],
    )
    assert (part.data["image"] == part.data["n"][:, None, None]).all()


@posix_only
@one_broker
def test_a_terminal_gets_a_progress_bar_and_a_pipe_gets_nothing(client, saved, shared_broker, namespace, capfd):
    script = (
        "import sys, tensorbroker as tb; tb.connect(sys.argv[1], namespace=sys.argv[2]).replay('t').load(sys.argv[3])"
    )
    terminal, child_end = os.openpty()
    path, environment = saved.rename(saved.with_name("[red].tbt")), {**os.environ, "TERM": "xterm"}
    with start_script(script, shared_broker.address, namespace, path, stderr=child_end, env=environment) as process:
        assert process.wait(PATIENCE) == 0
    shown = os.read(terminal, 1 << 16).decode()
    os.close(terminal)
    os.close(child_end)
    assert "Loading '[red].tbt'" in shown
    assert capfd.readouterr() == ("", "")
