"""A read-only key can follow a run, and can do nothing that the run would notice."""

from collections import namedtuple

import msgpack
import numpy as np
import pytest

import tensorbroker as tb
from tests.core.harness import ITEM
from tests.helpers import PATIENCE, in_thread, numbered, posix_only, stats_of, until, until_waiting


@pytest.fixture
def reader(connect, entrance):
    return connect(entrance, "reader")


def resources(owner, namespace):
    held = owner.stats(namespace=namespace)["namespaces"].get(namespace, {})
    return [(kind, name) for kind in ("replay", "queue", "store", "weights") for name in held.get(kind, ())]


def test_it_reads_tables_stores_and_stats(owner, reader, namespace, tmp_path):
    owner.replay("t", capacity=8, alpha=1).insert(numbered(0, 4))
    owner.queue("q", capacity=2).put(0)
    owner.store()["k"] = large = np.arange(1 << 18)
    replay = reader.replay("t", capacity=8, alpha=1)
    assert set(replay.sample(64).data["n"]) <= {0, 1, 2, 3}
    assert len(next(iter(replay.batches(3))).ids) == 3
    assert [part.data["n"].tolist() for part in replay.scan(10)] == [[0, 1, 2, 3]]
    replay.save(tmp_path / "table")
    assert (len(replay), len(reader.queue("q")), list(reader.store())) == (4, 1, ["k"])
    assert (reader.store()["k"] == large).all()
    assert reader.stats()["namespaces"][namespace]["queue"]["q"]["size"] == 1
    reader.close()


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_it_follows_weights_from_before_their_first_version(owner, reader, size):
    subscriber, target = reader.weights("w").subscribe(push=True), np.zeros(size)
    first = in_thread(subscriber.load_into, target, wait=True)
    owner.weights("w").publish(np.full(size, 1.0))
    assert first.result(PATIENCE) == 1
    owner.weights("w").publish(np.full(size, 2.0))
    assert (until(lambda: subscriber.load_into(target)), target[-1]) == (2, 2)


WRITES = {
    "insert": lambda client: (client.replay("t").insert(numbered(0, 1)), client.replay("t").flush()),
    "priorities": lambda client: (client.replay("t").update_priorities([1], [1.0]), client.replay("t").flush()),
    "put": lambda client: client.queue("q").put(np.zeros(1 << 20)),
    "background put": lambda client: (client.queue("q").put(0, wait=False), client.queue("q").flush()),
    "pop": lambda client: client.queue("q").pop(),
    "batches": lambda client: next(iter(client.queue("q").batches(1))),
    "store pop": lambda client: client.store().pop("k"),
    "publish": lambda client: client.weights("w").publish(np.zeros(1 << 22)),
    "finish": lambda client: client.finish(),
}


def test_its_writes_raise_and_name_the_cause(owner, reader):
    owner.replay("t", capacity=8, alpha=1).insert(numbered(0, 4))
    owner.queue("q", capacity=2).put(0)
    owner.store()["k"] = 0
    for name, write in WRITES.items():
        error = in_thread(write, reader).exception(PATIENCE)
        assert (type(error), "key 'reader' is read-only" in str(error)) == (tb.Unauthorized, True), name
    assert (len(owner.replay("t")), owner.queue("q").pop(), owner.store()["k"]) == (4, 0, 0)
    reader.close()


@pytest.mark.parametrize("kind", ["replay", "queue"])
def test_it_creates_nothing_and_may_wait_for_the_creator(owner, reader, namespace, kind):
    with pytest.raises(tb.Unauthorized, match=f"cannot create {kind} 'x'"):
        len(getattr(reader, kind)("x", capacity=1))
    assert (len(reader.store("s")), resources(owner, namespace)) == (0, [])
    waiting = in_thread(len, getattr(reader, kind)("y"))
    assert len(getattr(owner, kind)("y", capacity=3)) == waiting.result(PATIENCE) == 0


def test_it_fixes_neither_a_tables_fields_nor_their_names(owner, reader):
    assert len(owner.replay("t", capacity=2)) == 0
    with pytest.raises(tb.Unauthorized, match="fix the fields of replay 't'"):
        len(reader.replay("t", like=np.zeros(7)))
    with pytest.raises(tb.Unauthorized, match="fix the fields of replay 't'"):
        reader.replay("t").insert(np.zeros((1, 7)))
    owner.replay("t").insert((np.zeros(1), np.zeros(1)))
    owner.replay("t").flush()
    pair = namedtuple("Pair", "a b")(np.zeros(()), np.zeros(()))
    assert len(reader.replay("t", like=pair).sample(1).data) == 2
    assert not owner._connector.connection.call({"op": "replay.open", "name": "t"}).result.get("tuple_names")


@pytest.mark.parametrize(
    ("settings", "words"), [({"samples_per_insert": 1, "slack": 9}, "rate limiter"), ({"seed": 0}, "its seed")]
)
def test_it_only_scans_a_table_that_sampling_would_move(owner, reader, namespace, settings, words):
    early = in_thread(reader.replay("t").sample, 1)
    until(lambda: owner.stats(namespace=namespace)["namespaces"].get(namespace, {}).get("missing"))
    replay = owner.replay("t", capacity=8, **settings)
    replay.insert(numbered(0, 4))
    for call in lambda: early.result(PATIENCE), lambda: reader.replay("t").sample(1):
        with pytest.raises(tb.Unauthorized, match=words):
            call()
    replay.flush()
    assert sum(len(part.ids) for part in reader.replay("t").scan(3)) == 4
    assert stats_of(replay)["samples"] == 0


def test_it_does_not_bring_back_a_deleted_table(owner, connect, direct, namespace):
    replay = owner.replay("t", capacity=2)
    sleeper = in_thread(connect(direct, "full").replay("t", capacity=2).sample, 1)
    until_waiting(replay)
    replay.delete()
    with pytest.raises(tb.Timeout):
        connect(direct, "reader").replay("t").sample(1, timeout=0)
    assert (resources(owner, namespace), sleeper.done()) == ([], False)


def test_it_does_not_keep_an_unused_table_from_being_discarded(owner, connect, direct, namespace):
    assert len(owner.replay("t", capacity=2)) == len(connect(direct, "reader").replay("t")) == 0
    owner._connector.connection.call({"op": "replay.discard", "name": "t"})
    assert resources(owner, namespace) == []


@posix_only
def test_it_reads_a_shared_buffer_only_as_a_copy(owner, connect, direct):
    reader, live = connect(direct, "reader"), owner.store().shared("k", like=np.zeros(4))
    with pytest.raises(tb.Unauthorized, match="cannot write to shared memory"):
        reader.store().shared("k")
    live[0] = 1
    (copy := reader.store()["k"])[1] = 2
    assert (copy.tolist(), live.tolist()) == ([1, 2, 0, 0], [1, 0, 0, 0])


@pytest.mark.parametrize("key", ["reader", "theirs"])
def test_its_hello_does_not_fix_a_shards_place(entrance, namespace, key):
    with entrance.peer(key, namespace, shard=[1, 2]), entrance.peer("ours", namespace, shard=[0, 2]) as writer:
        assert writer.welcome["op"] == "welcome"
        with entrance.peer(key, namespace, shard=[1, 2]) as late:
            assert late.welcome.get("error") == {"reader": "Invalid", "theirs": None}[key]


def test_its_draw_from_a_shard_sets_no_default_priority_and_charges_nothing(direct, namespace):
    table = {"name": "t", "settings": msgpack.packb({"capacity": 4, "alpha": 1.0, "shard": [0, 2]})}
    with direct.peer("ours", namespace) as writer, direct.peer("reader", namespace) as reader:
        writer.ask("replay.open", schema=ITEM, **table)
        writer.ask("replay.draw", count=0, charge=0, highest=3, **table)
        before = writer.ask("replay.weigh", **table)
        assert "error" not in reader.ask("replay.draw", count=0, charge=50, highest=99, excess=7, **table)
        after = writer.ask("replay.weigh", **table)
    assert (after["told"], after["balance"]) == (3, before["balance"])


@pytest.mark.system
def test_it_samples_a_sharded_table_unless_that_has_a_limiter(direct, namespace):
    with tb.serve(keys=direct.keyring.path) as second:
        both = direct._replace(address=[direct.address, second.address])
        owner, reader = (tb.connect(both.address, key=both.key(key), namespace=namespace) for key in ("ours", "reader"))
        with owner, reader:
            for name, settings in {"free": {"alpha": 1}, "paced": {"samples_per_insert": 1, "min_size": 50}}.items():
                owner.replay(name, capacity=64, **settings).insert(numbered(0, 8))
                owner.replay(name).flush()
            assert set(reader.replay("free").sample(512).data["n"]) == set(range(8))
            with pytest.raises(tb.Unauthorized, match="rate limiter"):
                reader.replay("paced").sample(1)
