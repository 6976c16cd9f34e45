"""Streams, updates, unpaced inserts and ragged fields across a restart."""

import itertools
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

from tensorbroker.journal import table
from tensorbroker.wire.inference import infer
from tests.episodes import Model, all_windows, steps, windows_in
from tests.helpers import PATIENCE, in_thread, numbered, stats_of, until
from tests.journal.harness import LIMITS, Harness, _columns, crashed, disk_bytes, files_of, flip, records_of

FORMAT_2 = Path(__file__).parent / "fixtures" / "format-2"


def everything(replay):
    (part,) = replay.scan(10_000)
    return part.ids, part.data


def chances(replay):
    sample = replay.sample(3000)
    return dict(zip(windows_in(sample), sample.probabilities.tolist(), strict=True))


def test_streams_go_on_across_restarts_with_the_same_windows_and_chances(client, site):
    settings = {"capacity": 40, "length": 3, "stride": 2, "pad": True}
    uniform, ranked = client.replay("uniform", **settings), client.replay("ranked", alpha=1, **settings)
    model, streams, rng = Model(**settings), [uniform.stream(2), ranked.stream(2)], np.random.default_rng(0)
    for how in "kill", "stop", "kill":
        for turn, last in enumerate(rng.random((13, 2)) < 0.1):
            step = steps([model.add(env, last[env]) for env in range(2)])
            streams[0].add(step, last)
            streams[1].add(step, last, rng.integers(1, 4, 2) if turn % 3 else None)
        ranked.update_priorities(ranked.sample(2).ids, [5, 0.5])
        uniform.flush()
        ranked.flush()
        before = chances(ranked)
        site.restart(how)
        assert all_windows(uniform) == before.keys() == model.windows()
        assert chances(ranked) == pytest.approx(before)


def test_updates_text_and_the_unpaced_count_survive_a_kill(client, site):
    replay = client.replay("t", max_bytes=200_000, ragged=["tokens"], samples_per_insert=1, slack=1000)
    for start in range(0, 200, 10):
        batch = {"text": [f"é{n}" * 7 * n for n in range(start, start + 10)], "tokens": [np.arange(start)] * 10}
        replay.insert(numbered(start, start + 10) | batch, paced=start == 100)
    ids, _ = everything(replay)
    replay.update(ids[-3:], {"obs": np.full((3, 3), -1, "f")})
    replay.flush()
    before = everything(replay)
    site.restart()
    np.testing.assert_equal(everything(replay), before)
    assert (before[1]["obs"][-4:, 0].tolist(), stats_of(replay)["balance"]) == ([196, -1, -1, -1], 10)
    assert 0 < len(replay) < 200


def test_a_folder_stays_at_format_1_until_it_needs_2(client, site):
    def marker():
        return (site.path / "FORMAT").read_text()

    replay = client.replay("t", capacity=10, samples_per_insert=1)
    replay.insert(numbered(0, 2))
    list(replay.scan(2))
    assert marker() == "tensorbroker 1\n"
    needs = [
        lambda: (
            free := client.replay("free", capacity=9, samples_per_insert=1),
            free.insert(np.ones(2), paced=False),
            free.flush(),
        ),
        lambda: (replay.update(replay.sample(1).ids, {"n": np.zeros(1, int)}), replay.flush()),
        lambda: len(client.replay("windows", capacity=10, length=2)),
        lambda: (text := client.replay("text", capacity=10), len(text), text.insert(["a"]), text.flush()),
    ]
    for need in needs:
        (site.path / "FORMAT").write_text("tensorbroker 1\n")
        need()
        assert marker() == "tensorbroker 2\n"


def assign(harness, numbers, value, width):
    ids, batch = np.asarray(numbers) + harness.resource("replay").origin, numbered(0, 1, width)
    columns = _columns([ids, np.full((len(ids), width), value, "f")])
    return harness.call("replay.assign", columns, count=len(ids), fields=[1], schema=infer(batch, LIMITS, axes=1).data)


def observations(harness):
    storage = harness.resource("replay").storage
    return storage.export(storage.first, storage.end).columns[1][:, 0].tolist()


@pytest.mark.usefixtures("small_files")
@pytest.mark.parametrize("seed", range(4))
def test_endless_updates_take_bounded_disk_and_are_all_kept(path, monkeypatch, seed):
    monkeypatch.setattr(table, "CHUNK", 1000)  # A sweep then takes several turns.
    rng, model = np.random.default_rng(seed), list(range(30))
    for run in range(4):
        with Harness(path) as harness:
            if not run:
                harness.insert(0, 30, width=20, capacity=30, alpha=seed % 2)
            assert observations(harness) == model[-30:]
            for turn in range(60):
                if seed > 1 and turn % 10 == 0:
                    harness.insert(len(model), len(model) + 3, width=20)
                    model += range(len(model), len(model) + 3)
                for number in (numbers := len(model) - rng.integers(1, 31, 4)):
                    model[number] = -turn
                assert assign(harness, numbers, -turn, 20) == {}
        crashed(path)
        assert disk_bytes(path) < 30_000


def test_a_retried_update_finds_its_receipt(path):
    with Harness(path) as harness:
        harness.insert(0, 2, capacity=10)
        harness.session.confirm = lambda _: None
        assign(harness, [0], 5, 3)
        request = harness.last_id
    with Harness(path) as harness:
        assert request in harness.session.replies


def test_a_salvage_leaves_a_break_where_steps_were_lost(client, site):
    replay = client.replay("t", capacity=100, length=2)
    stream = replay.stream()
    for start in 0, 3, 6:
        stream.extend(steps(range(start, start + 3)))
        replay.flush()
    replay.update(everything(replay)[0][-1:], {"obs": steps([8])["obs"]})
    replay.flush()
    site.stop()
    (file,) = files_of(site.path, "replay")
    flip(file, records_of(file, "rows")[1].offset + 30)
    site.start(salvage=True)
    assert all_windows(replay) == {(0, 1), (1, 2), (6, 7), (7, 8)}


def test_format_2_opens_whole(site, connect):
    shutil.copytree(FORMAT_2, site.path)
    site.start()
    replay = connect(site.address, namespace="run").replay("t", length=3, stride=2, pad=True, seed=1, ragged=["tokens"])
    expected = {(2, 3, 4): 3, (4, 5, 6): 5, (6, -1, -1): 7, (7, 8, 9): 2, (9, 10, 11): 1}
    assert chances(replay) == pytest.approx({window: priority / 18 for window, priority in expected.items()})
    _, data = everything(replay)
    assert (data["text"], list(map(len, data["tokens"]))) == ([f"é{n}" for n in range(2, 12)], [*range(2, 12)])
    assert (data["latent"].tolist(), stats_of(replay)["balance"]) == ([0] * 8 + [0.5, 1.5], -9000)


@pytest.mark.system
@pytest.mark.parametrize("settings", [{"capacity": 900}, {"max_bytes": 3_000_000, "frames": {"image": 2}}], ids=str)
def test_kills_amid_streams_and_updates_break_no_episode(client, site, connect, settings):
    """Files roll, are rewritten and are retired meanwhile, and the writers never pause for the kills."""
    replay, stop = client.replay("t", length=5, alpha=1, **settings), threading.Event()

    def text(n):
        return str(n) * (n % 97) * 5

    def write(first):
        stream = (own := connect(site.address).replay("t")).stream()
        for n in itertools.count(first):
            image = np.random.default_rng(n).integers(256, size=(40, 40), dtype=np.uint8)
            stream.add({**steps(n), "image": image, "text": text(n), "mirror": 0})
            if stop.is_set():
                break
        own.flush()

    writers, mirrored = [in_thread(write, first) for first in (0, 1_000_000)], set()
    for turn in range(6):
        until(lambda turn=turn: stats_of(replay).get("inserts", 0) > 500 * (turn + 1))
        for _ in range(40):
            sample = replay.sample(8, timeout=PATIENCE)
            assert (np.diff(windows_in(sample)) == 1).all()
            replay.update(sample.step_ids, {"mirror": sample.data["n"] + 1})
            mirrored.update(sample.data["n"].ravel().tolist())
        site.restart()
    stop.set()
    for writer in writers:
        writer.result(PATIENCE)
    replay.flush()
    site.restart()
    _, data = everything(replay)
    numbers = data["n"].tolist()
    assert data["text"] == list(map(text, numbers))
    assert data["mirror"].tolist() == [(n + 1) * (n in mirrored) for n in numbers]
    runs = [data["n"][(data["n"] >= 1_000_000) == second] for second in (False, True)]
    assert all((np.diff(run) == 1).all() for run in runs)
    assert stats_of(replay)["windows"]["count"] == sum(max(len(run) - 4, 0) for run in runs)
    assert stats_of(replay)["evictions"] > len(numbers)
