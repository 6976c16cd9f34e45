"""The limits that a broker is started with. Past one, the refusal names it and the client goes on."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.cli import main
from tensorbroker.config.options import available_memory, configure, parse_size
from tensorbroker.server import broker
from tests.helpers import numbered, until
from tests.peer import NONE, Peer, layout

TIGHT = {
    "header_bytes": 20_000,
    "value_bytes": 300_000,
    "sample_bytes": 100_000,
    "tree_depth": 4,
    "leaves": 20,
    "name_length": 200,
    "resources": 5,
    "clients": 3,
    "parked_requests": 128,
}


@pytest.fixture(scope="module")
def tight_broker():
    with tb.serve(limits={**TIGHT, "value_bytes": "300kB"}) as broker:
        yield broker


@pytest.fixture
def client(connect, tight_broker, shm):
    with connect(tight_broker.address, shm=shm) as client:
        yield client
        client.reset()


@pytest.fixture
def shm(request):
    return getattr(request, "param", False)


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def reserve(client, value):
    with client.queue("q", capacity=2).reserve(like=value):
        pass


WRITES = {
    "store": lambda client, value: client.store().update(k=value),
    "put": lambda client, value: client.queue("q", capacity=2).put(value),
    "reserve": reserve,
    "publish": lambda client, value: client.weights("w").publish(value),
}


def test_the_broker_reports_the_limits_that_it_was_given(client):
    assert client.stats()["broker"]["limits"] == TIGHT


@pytest.mark.parametrize("shm", [True, False], ids=["shm", "tcp"], indirect=True)
@pytest.mark.parametrize("write", WRITES)
def test_an_oversized_value_raises_in_the_sender_with_its_size_and_the_limit(client, write):
    with pytest.raises(tb.LimitExceeded, match=r"300,001 .* value_bytes limit of 300,000"):
        WRITES[write](client, np.zeros(300_001, np.uint8))
    assert client.stats()["clients"][-1]["bytes_in"] < 10_000
    WRITES[write](client, np.zeros(300_000, np.uint8))


def test_value_bytes_does_not_refuse_inserts_that_were_joined_or_cut_by_the_client(client):
    replay = client.replay("t", capacity=2000)
    replay.insert(numbered(0, 1000, width=250))
    for n in range(1000, 2000, 50):
        replay.insert(numbered(n, n + 50, width=250))
    replay.flush()
    assert len(replay) == 2000


@pytest.mark.parametrize(
    ("limit", "fits", "over"),
    [
        ("tree_depth", nested(4), nested(5)),
        ("leaves", [np.zeros(1) for _ in range(20)], [np.zeros(1) for _ in range(21)]),
        ("header_bytes", [0.5] * 2000, [0.5] * 2500),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tree_past_a_limit_is_refused_and_one_within_it_comes_back(client, limit, fits, over):
    store = client.store()
    store["k"] = fits
    with pytest.raises(tb.LimitExceeded, match=f"{limit} limit of {TIGHT[limit]:,}"):
        store["k"] = over
    assert store["k"] == fits


@pytest.mark.parametrize(
    ("limit", "value"),
    [("value_bytes", [layout("|u1", 300_001), 300_001, None]), ("header_bytes", [bytes(20_000), 0, None])],
    ids=["value_bytes", "header_bytes"],
)
def test_the_broker_holds_a_client_that_does_not_check_to_its_limits(tight_broker, namespace, limit, value):
    with Peer(tight_broker.address, namespace) as peer:
        peer.greet()
        reply = peer.ask("weights.publish", name="w", values=[value, NONE], deferred=True)
        assert (reply["error"], limit in reply["message"]) == ("LimitExceeded", True)
        peer.send({"op": "bye"})
        assert peer.receive()["op"] == "bye"


def test_names_keys_and_namespaces_are_held_to_name_length(connect, tight_broker, client):
    client.store("n" * 200)["k" * 200] = 1
    stranger = connect(tight_broker.address, namespace="n" * 201)
    for call in lambda: len(client.store("n" * 201)), lambda: client.store().add("k" * 201, 1), stranger.stats:
        with pytest.raises(tb.LimitExceeded, match=r"201 .* name_length limit of 200"):
            call()


def test_a_batch_is_held_to_sample_bytes(client):
    replay = client.replay("t", capacity=1)
    replay.insert(numbered(0, 1, width=250))
    with pytest.raises(tb.LimitExceeded, match=r"batch of 100.* sample_bytes limit of 100,000"):
        replay.sample(100)
    assert len(replay.sample(90).ids) == 90


def test_one_resource_too_many_is_refused_until_another_is_deleted(client):
    for name in "abcde":
        client.store(name)["k"] = 1
    with pytest.raises(tb.LimitExceeded, match="resources limit of 5"):
        len(client.queue("q", capacity=1))
    client.store("a").delete()
    assert len(client.queue("q", capacity=1)) == 0


def test_one_client_too_many_is_refused_and_gets_in_when_another_leaves(connect, tight_broker, client):
    def is_served(client):
        try:
            return bool(client.stats())
        except tb.LimitExceeded:
            return False

    with connect(tight_broker.address) as second, connect(tight_broker.address) as third:
        assert all(map(is_served, [client, second, third]))
        with connect(tight_broker.address) as fourth:
            with pytest.raises(tb.LimitExceeded, match="clients limit of 3"):
                fourth.stats()
            third.close()
            until(lambda: is_served(fourth), timeout=20)  # less than a lease, after which any client tries again


def test_an_ordinary_client_works_within_the_fewest_parked_requests(client):
    replay = client.replay("t", capacity=10, alpha=1)
    for n in range(300):
        replay.insert(numbered(n, n + 1))
        replay.update_priorities([0], [1])
    for _, sample in zip(range(300), replay.batches(2), strict=False):
        replay.update_priorities(sample.ids, [1, 2])
    replay.flush()
    assert len(replay) == 10


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"values": 1}, "no limit 'values'; the limits are header_bytes"),
        ({"leaves": 0}, "leaves must be a positive"),
        ({"clients": "many"}, "clients must be a positive"),
        ({"tree_depth": 201}, "tree_depth can be 200 at most"),
        ({"header_bytes": 100}, "header_bytes must be at least"),
        ({"name_length": 10}, "name_length must be at least"),
        ({"parked_requests": 1}, "parked_requests must be at least"),
        (["leaves"], "must map names"),
    ],
)
def test_a_limit_that_could_not_work_is_refused_by_name(limits, words):
    with pytest.raises(tb.Invalid, match=words):
        configure(limits=limits)


def test_the_flag_sets_one_limit_each_time_it_is_given(monkeypatch):
    monkeypatch.setattr(broker.Server, "__init__", lambda self, config: setattr(self, "config", config))
    monkeypatch.setattr(broker.Server, "run", lambda self, *_: print(self.config.limits))
    result = CliRunner().invoke(main, ["serve", "--limit", "value_bytes=1GB", "--limit", "leaves=7"])
    assert str(Limits(value_bytes=10**9, leaves=7)) in result.output
    result = CliRunner().invoke(main, ["serve", "--limit", "leaves"])
    assert (result.exit_code, "leaves must be" in result.output) == (1, True)


def test_the_docs_give_every_limit_with_its_default():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| (\d[\d,]*(?: .iB)?) \|", page, re.MULTILINE)
    assert {name: parse_size(name, text.replace(",", "")) for name, text in rows} == dataclasses.asdict(Limits())


def test_max_memory_defaults_to_three_quarters_of_what_there_is():
    assert configure().max_memory == available_memory() * 3 // 4


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"memory.max": "max"}, None),
        ("0::/", {"memory.max": 1000}, 1000),
        ("0::/jobs/7/step", {"jobs/7/step/memory.max": "max", "jobs/7/memory.max": 1000, "jobs/8/memory.max": 1}, 1000),
        ("5:cpu:/other\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 1000}, 1000),
        ("4:memory:/on/the/host", {"memory/memory.limit_in_bytes": 1000}, 1000),
    ],
)
def test_a_container_or_a_job_has_only_its_own_memory(tmp_path, membership, files, expected):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": size for name, size in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert available_memory(tmp_path) == (expected or psutil.virtual_memory().total)
