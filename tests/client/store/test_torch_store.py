"""`as_torch_store`, beside a real TCPStore, and under real process groups."""

import contextlib
import gc
import pickle
from datetime import timedelta

import psutil
import pytest
import torch.distributed as dist

from tests.helpers import PATIENCE, in_thread, start_script, until_waiting

BRIEF = timedelta(milliseconds=50)


@pytest.fixture
def store(client):
    return client.store("group").as_torch_store()


def outcome(call, store):
    try:
        return call(store)
    except dist.DistStoreError as error:
        return type(error)


CALLS = [
    lambda store: store.set("text", "é"),
    lambda store: store.get("text"),
    lambda store: store.set("bytes", b"\xff\x00"),
    lambda store: store.set("empty", ""),
    lambda store: store.multi_get(["bytes", "empty", "text", "bytes"]),
    lambda store: [store.add("count", 5), store.add("count", -7), store.add("count", 0), store.get("count")],
    lambda store: [store.set("digits", "40"), store.add("digits", 2), store.add("digits", 1), store.get("digits")],
    lambda store: [store.append("count", "1"), store.get("count"), store.add("count", 1)],
    lambda store: [store.append("log", "a"), store.append("log", b"\xfe"), store.get("log")],
    lambda store: [store.compare_set("leader", "x", "a"), store.check(["leader"])],
    lambda store: [store.compare_set("leader", "", "a"), store.compare_set("leader", "", "b")],
    lambda store: [store.compare_set("leader", "b", "c"), store.compare_set("leader", "a", "d"), store.get("leader")],
    lambda store: [store.compare_set("digits", "43", "7"), store.compare_set("empty", "", "full")],
    lambda store: [store.multi_set(["a", "b"], ["1", b"2"]), store.multi_get(["b", "a"])],
    lambda store: [store.check(["a", "b"]), store.check(["a", "absent"]), store.check([])],
    lambda store: [store.wait(["a", "b"]), store.wait(["a"], BRIEF)],
    lambda store: store.wait(["a", "absent"], BRIEF),
    lambda store: [store.delete_key("a"), store.delete_key("a"), store.check(["a"])],
    lambda store: store.num_keys(),
    lambda store: [store.has_extended_api(), store.timeout],
    lambda store: [store.set_timeout(BRIEF), store.timeout, store.clone().timeout],
    lambda store: store.get("absent"),
    lambda store: store.multi_get(["b", "absent"]),
    lambda store: store.wait(["absent"]),
    lambda store: [store.clone().set("cloned", "1"), store.get("cloned")],
]


@pytest.mark.parametrize("prefixed", [False, True], ids=["from Python", "from C++"])
def test_every_call_does_what_tcp_stores_does(store, prefixed):
    stores = [store, dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)]
    if prefixed:
        stores = [dist.PrefixStore("prefix", each) for each in stores]
    ours, theirs = ([outcome(call, each) for call in CALLS] for each in stores)
    assert ours == theirs
    assert ours.count(dist.DistStoreError) == 4


def test_a_prefix_store_outlives_our_last_reference(client):
    prefixed = dist.PrefixStore("prefix", client.store().as_torch_store()).clone()
    gc.collect()
    prefixed.set("k", "v")
    assert dict(client.store()) == {"prefix/k": b"v"}


@pytest.mark.parametrize("timeout", [timedelta(0), timedelta(seconds=PATIENCE)], ids=["no limit", "a limit"])
def test_a_wait_in_cpp_lets_other_threads_run(client, store, timeout):
    store.set_timeout(timeout)
    waiting = in_thread(dist.PrefixStore("prefix", store).get, "k")
    until_waiting(client.store("group"))
    store.set("prefix/k", "v")
    assert waiting.result(PATIENCE) == b"v"


def test_racing_clients_lose_no_write(connect, store):
    def work(store, letter):
        for _ in range(20):
            store.append("log", letter)
            store.add("count", 1)
        return store.compare_set("leader", "", letter)

    store.set("count", "0")
    futures = [in_thread(work, connect().store("group").as_torch_store(), letter) for letter in "abc"]
    assert {future.result(PATIENCE) for future in futures} == {store.get("leader")}
    assert bytes(sorted(store.get("log"))) == b"a" * 20 + b"b" * 20 + b"c" * 20
    assert store.get("count") == b"60"


def test_a_pickled_copy_has_the_same_keys_and_timeout(store):
    store.set("k", "v")
    store.set_timeout(BRIEF)
    copy = pickle.loads(pickle.dumps(store))
    assert (copy.get("k"), copy.timeout, copy.list_keys()) == (b"v", BRIEF, ["k"])


def test_bad_input_raises_torchs_error_and_changes_nothing(client, store):
    client.store("group").update(tree={"a": 1}, word=b"word")
    for call, message in [
        (lambda: store.get("tree"), "'tree' is a dict"),
        (lambda: store.add("word", 1), "not an integer"),
        (lambda: store.multi_set(["a", "b"], ["1"]), "2 keys, but 1 values"),
        (lambda: store.multi_set(["a", "b"], ["1", None]), "'b' is a NoneType"),
    ]:
        with pytest.raises(dist.DistStoreError, match=message):
            call()
    assert dict(client.store("group")) == {"tree": {"a": 1}, "word": b"word"}


def test_a_missing_broker_is_a_network_error(connect, vacant_address):
    with pytest.raises(dist.DistNetworkError):
        connect(vacant_address, timeout=0.1).store().as_torch_store().set("k", "v")


RANK = """
    import gc, sys, torch, torch.distributed as dist, tensorbroker as tb
    from datetime import timedelta

    client, rank, size = tb.connect(sys.argv[1], namespace=sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])

    def init(seconds=50):
        store = client.store("group").as_torch_store
        dist.init_process_group("gloo", store=store(), rank=rank, world_size=size, timeout=timedelta(seconds=seconds))
        gc.collect()

    def total(group=None):
        dist.all_reduce(number := torch.tensor(rank + 1), group=group)
        return int(number)
"""


@pytest.fixture
def run_ranks(shared_broker, client, namespace, monkeypatch):
    """Runs `RANK` and some more source in each of several processes, and returns what they print."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", next(name for name in psutil.net_if_addrs() if name.startswith("lo")))

    def run_ranks(source, size, ranks=None):
        with contextlib.ExitStack() as stack:
            arguments = [(shared_broker.address, namespace, rank, size) for rank in ranks or range(size)]
            processes = [stack.enter_context(start_script(RANK + source, *each)) for each in arguments]
            outputs = [process.communicate(timeout=PATIENCE) for process in processes]
        assert [process.returncode for process in processes] == [0] * len(processes), outputs
        return [stdout.splitlines()[-1] for stdout, _ in outputs]

    return run_ranks


@pytest.mark.system
def test_groups_and_ddp_work_across_processes_that_exit_without_tidying_up(run_ranks):
    source = """
    init()
    dist.barrier()
    pair = dist.new_group([0, 2])
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([3.0 * rank])).backward()
    print(total(), total(pair) if rank != 1 else None, model.module.weight.grad.item())
    dist.barrier()
    """
    assert run_ranks(source, 3) == ["6 4 3.0", "6 None 3.0", "6 4 3.0"]


@pytest.mark.system
def test_a_group_is_made_again_under_one_name_by_the_same_processes_and_by_later_ones(run_ranks):
    source = """
    totals = []
    for _ in range(5):
        init()
        totals.append(total() + total(dist.new_group()))
        dist.destroy_process_group()
    print(totals)
    """
    for _ in range(2):
        assert run_ranks(source, 2) == [str([6] * 5)] * 2


@pytest.mark.system
def test_a_rank_that_never_comes_is_torchs_timeout_and_spoils_no_later_run(run_ranks):
    source = """
    try:
        init(seconds=0.2)
    except dist.DistStoreError as error:
        print(error)
    """
    assert run_ranks(source, 2, ranks=[0])[0].startswith("wait timeout after 200ms")
    assert run_ranks("\n    init(); print(total())", 2) == ["3", "3"]
