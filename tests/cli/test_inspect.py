import hashlib
import json
import shutil
import zipfile

import numpy as np
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tests.helpers import numbered, stats_of

FILM = np.random.default_rng(0).integers(4, size=(60, 16, 16), dtype=np.uint8)
STACKS = FILM[np.arange(50)[:, None] + np.arange(4)]
ODD = "../\x1b[2J\n"


def inspect(*args, exit_code=0):
    result = CliRunner().invoke(main, ["inspect", *map(str, args)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def fill(client):
    limited = client.replay("t", capacity=101, alpha=0.5, samples_per_insert=1, slack=1000)
    limited.insert(numbered(0, 150), priorities=np.arange(150) - 49.0 * (np.arange(150) >= 49))
    for name, compress in ("packed", True), ("raw", False):
        client.replay(name, capacity=50, frames={"obs": 2}, compress=compress).insert({"obs": STACKS})
    for number in range(5):
        client.queue("q", capacity=8).put({"x": np.full(2, number)})
    client.store(ODD).set_many({"..": "é" * 300, "n": 3, "big": np.arange(1_200_000)})
    client.weights("w").publish({"p": np.ones(2, np.float32)}, meta={"step": 7})
    limited.flush()


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with tb.serve(data_dir=tmp_path_factory.mktemp("running")) as broker, tb.connect(broker.address) as client:
        fill(client)
        client.stats()
        yield broker, client


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    path = tmp_path_factory.mktemp("stopped")
    with tb.serve(data_dir=path) as broker, tb.connect(broker.address) as client:
        fill(client)
    return path


@pytest.fixture(params=["running", "stopped"])
def source(request):
    found = request.getfixturevalue(request.param)
    return [found] if request.param == "stopped" else ["--connect", found[0].address]


def digests(path):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in path.rglob("*") if file.is_file()}


def test_it_gives_sizes_schemas_percentiles_and_items(source):
    found = {resource["name"]: resource for resource in json.loads(inspect(*source, "--json"))["resources"]}
    assert {name: found[name]["size"] for name in ("t", "packed", "q", ODD)} == {"t": 101, "packed": 50, "q": 5, ODD: 3}
    assert found["t"]["fields"] == {"n": "int64 ()", "obs": "float32 (3,)"}
    assert found["t"]["priorities"] == pytest.approx({f"p{rank}": rank for rank in (0, 1, 10, 50, 90, 99, 100)})
    assert found["t"]["items"]["data/n"] == "int64 (3,) [49, 50, 51]"
    assert found["w"]["version"] == 1
    assert found["w"]["items"]["meta/step"] == "7"


def test_names_reach_the_terminal_as_text(source):
    output = inspect(*source)
    assert repr(ODD) in output
    assert "\x1b" not in output


def test_the_export_holds_every_item(source, tmp_path):
    inspect(*source, "--export", tmp_path / "all.npz")
    with np.load(tmp_path / "all.npz") as saved:
        assert saved["default/replay/t/data/n"].tolist() == list(range(49, 150))
        assert saved["default/replay/t/priorities"] == pytest.approx(np.arange(101))
        assert np.array_equal(saved["default/replay/packed/data/obs"], STACKS)
        assert np.array_equal(saved["default/replay/raw/data/obs"], STACKS)
        assert [saved[name][0] for name in saved if name.startswith("default/queue/q/")] == [0, 1, 2, 3, 4]
        store = "default/store/..%2F%1B%5B2J%0A/"
        assert (saved[store + "%2E%2E"], saved[store + "n"]) == ("é" * 300, 3)
        assert np.array_equal(saved[store + "big"], np.arange(1_200_000))
        assert saved["default/weights/w/data/p"].tolist() == [1, 1]
    with zipfile.ZipFile(tmp_path / "all.npz") as archive:
        assert not any(".." in name.split("/") for name in archive.namelist())


def test_keys_that_are_spelled_alike_stay_apart(client, shared_broker, namespace, tmp_path):
    item = {1: np.zeros(1), "1": np.ones(1)}
    client.store()["k"], replay = item, client.replay("t", capacity=1)
    replay.insert(item)
    replay.flush()
    inspect("--connect", shared_broker.address, "--namespace", namespace, "--export", tmp_path / "all.npz")
    with np.load(tmp_path / "all.npz") as saved:
        for path in f"{namespace}/store/default/k/1", f"{namespace}/replay/t/data/1":
            assert {saved[path].item(), saved[f"{path}/2"].item()} == {0, 1}


def test_an_export_never_overwrites(stopped, tmp_path):
    (tmp_path / "mine.npz").write_text("mine")
    assert "exists" in inspect(stopped, "--export", tmp_path / "mine.npz", exit_code=1)
    assert (tmp_path / "mine.npz").read_text() == "mine"


def test_a_filter_selects_and_says_when_nothing_matches(stopped):
    assert [resource["kind"] for resource in json.loads(inspect(stopped, "--name", "q", "--json"))["resources"]] == [
        "queue"
    ]
    assert "nothing named 'other'" in inspect(stopped, "--namespace", "other", exit_code=1)


def test_looking_consumes_nothing_and_moves_no_limiter(running, tmp_path):
    broker, client = running
    inspect("--connect", broker.address, "--export", tmp_path / "all.npz")
    queue = stats_of(client.queue("q"))
    assert (queue["size"], queue["leased"], queue["redeliveries"]) == (5, 0, 0)
    assert stats_of(client.replay("t"))["samples"] == 0
    assert stats_of(client.store(ODD))["reads"] == 0


def test_looking_changes_no_file(stopped):
    before = digests(stopped)
    assert "every checksum holds" in inspect(stopped)
    assert digests(stopped) == before


def spoil(path):
    file = max(path.glob("queue-*/*.log"))
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 2)
        byte = opened.read(1)
        opened.seek(-1, 1)
        opened.write(bytes([byte[0] ^ 1]))
    return file


def test_damage_in_a_folder_is_named_and_the_rest_is_shown(stopped, tmp_path):
    copy = shutil.copytree(stopped, tmp_path / "copy")
    file, before = spoil(copy), digests(copy)
    output = inspect(copy, exit_code=1)
    assert f"{file} is damaged at offset" in output
    assert "queue 'q' in namespace 'default': 4 items" in output
    assert digests(copy) == before


def test_a_running_brokers_files_are_checked_on_request(tmp_path):
    with tb.serve(data_dir=tmp_path) as broker, tb.connect(broker.address) as client:
        fill(client)
        assert "every checksum holds" in inspect("--connect", broker.address, "--check")
        file = spoil(tmp_path)
        assert f"{file} is damaged at offset" in inspect("--connect", broker.address, "--check", exit_code=1)
        assert "a broker is using" in inspect(tmp_path, exit_code=1)


def test_what_cannot_be_inspected_is_a_one_line_error(tmp_path, shared_broker):
    assert "is not a data folder" in inspect(tmp_path, exit_code=1)
    assert "no --data-dir" in inspect("--connect", shared_broker.address, "--check", exit_code=1)


def test_a_shards_items_are_exported_under_the_ids_that_a_sample_gives(connect, addresses, namespace, tmp_path):
    table = connect(addresses[:2]).replay("t", capacity=4)
    table.insert(numbered(0, 4))
    table.flush()
    sample = table.sample(200)
    inspect("--connect", addresses[1], "--namespace", namespace, "--export", tmp_path / "second.npz")
    with np.load(tmp_path / "second.npz") as saved:
        exported = set(zip(*(saved[f"{namespace}/replay/t/{field}"] for field in ("ids", "data/n")), strict=True))
    assert len(exported) == 2
    assert exported <= set(zip(sample.ids, sample.data["n"], strict=True))


def test_the_export_holds_episodes_and_ragged_fields(client, shared_broker, namespace, tmp_path):
    replay = client.replay("t", capacity=8, length=2, ragged=["x"])
    replay.stream().extend({"text": ["é", "", "ab"], "x": [np.ones((n, 2)) for n in (2, 0, 1)]}, [0, 1, 0])
    replay.flush()
    inspect("--connect", shared_broker.address, "--namespace", namespace, "--export", tmp_path / "all.npz")
    with np.load(tmp_path / "all.npz") as archive:
        saved = {name.partition("/t/")[2]: archive[name] for name in archive}
    assert (saved["last"].tolist(), (np.diff(saved["episodes"]) != 0).tolist()) == ([0, 1, 0], [0, 1])
    assert (saved["data/text/lengths"].tolist(), saved["data/text/values"].tobytes()) == ([2, 0, 2], "éab".encode())
    assert (saved["data/x/lengths"].tolist(), saved["data/x/values"].shape) == ([2, 0, 1], (3, 2))
