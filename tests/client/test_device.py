"""`device=` without a GPU. The meta device, which holds no data, shows what is moved."""

import collections
import threading

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker.client import connection, device as devices
from tests.helpers import client_on_each_transport, stats_of
from tests.shm.helpers import block, mark_of, one_transport

client = client_on_each_transport


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=4)


def by_get(queue, device):
    with queue.get(device=device) as item:
        return item


def by_pop(queue, device):
    return queue.pop(device=device)


def by_batches(collate, unwrap=lambda batch: batch):
    def take(queue, device):
        with queue.batches(1, collate=collate, device=device) as batches:
            return unwrap(next(batches))

    return take


TAKES = {
    "get": by_get,
    "pop": by_pop,
    "stack": by_batches("stack"),
    "list": by_batches("list", lambda batch: batch[0]),
    "function": by_batches(lambda items: items[0]),
}
takes = pytest.mark.parametrize("take", TAKES.values(), ids=TAKES)


@takes
@pytest.mark.parametrize("device", ["cpu", torch.device("meta")], ids=str)
def test_a_queues_arrays_and_tensors_become_tensors_on_the_device(queue, take, device):
    queue.put({"array": block(3), "rest": [torch.ones(2, dtype=torch.bfloat16), np.empty(0, bool)], "name": "a"})
    item = take(queue, device)
    tensors = [item["array"], *item["rest"]]
    assert [tensor.dtype for tensor in tensors] == [torch.int32, torch.bfloat16, torch.bool]
    assert {tensor.device for tensor in tensors} == {torch.device(device)}
    assert item["name"] in ("a", ["a"])
    assert device != "cpu" or mark_of(item["array"]) == 3


@one_transport
def test_numbers_stay_numbers_in_an_item_and_are_moved_once_stacked(queue):
    for _ in range(2):
        queue.put((1, np.float32(2)))
    assert repr(queue.pop(device="meta")) == repr((1, np.float32(2)))
    stacked = TAKES["stack"](queue, "meta")
    assert [(tensor.is_meta, tensor.dtype) for tensor in stacked] == [(True, torch.int64), (True, torch.float32)]


@one_transport
def test_device_wins_over_a_numpy_client(connect, shm):
    queue = connect(shm=shm, numpy=True).queue("q", capacity=1)
    queue.put(np.arange(3, dtype=">i4"))
    assert torch.equal(queue.pop(device="cpu"), torch.arange(3, dtype=torch.int32))


Pair = collections.namedtuple("Pair", "obs other")


@pytest.mark.parametrize(
    ("collate", "pick"),
    [
        (lambda items: Pair(items[0], None), lambda batch: batch.obs),
        (lambda items: collections.OrderedDict(obs=items[0]), lambda batch: batch["obs"]),
        (lambda items: np.stack(items)[:, ::-1], lambda batch: batch),
    ],
    ids=["named tuple", "ordered dict", "reversed view"],
)
@one_transport
def test_what_a_collate_function_returns_is_moved(queue, collate, pick):
    queue.put(np.arange(4))
    assert pick(by_batches(collate)(queue, "meta")).is_meta


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("prefetched", [False, True], ids=["sample", "batches"])
def test_a_sample_is_moved_and_its_ids_stay_on_the_cpu(client, device, prefetched):
    replay = client.replay("r", capacity=4, alpha=1.0)
    replay.insert({"obs": block(5)[None]})
    sample = next(replay.batches(2, device=device)) if prefetched else replay.sample(2, device=device)
    assert {tensor.device.type for tensor in (sample.data["obs"], sample.weights, sample.probabilities)} == {device}
    assert (sample.ids.device.type, sample.ids.dtype, sample.weights.dtype) == ("cpu", torch.int64, torch.float32)
    replay.update_priorities(sample.ids, [1, 2])
    replay.flush()


@takes
@pytest.mark.parametrize("device", ["gpu", "cuda:99", 1.5])
@one_transport
def test_a_device_that_cannot_be_used_is_refused_before_an_item_is_taken(queue, take, device):
    queue.put(1)
    with pytest.raises(tb.Invalid, match="device="):
        take(queue, device)
    stats = stats_of(queue)
    assert (stats["size"], stats["leased"]) == (1, 0)


@takes
@pytest.mark.parametrize("device", ["mps", "xpu:1"])
@one_transport
def test_only_the_consumers_thread_uses_a_device_other_than_cuda(queue, take, device, monkeypatch):
    moves, move = [], torch.Tensor.to

    def to(tensor, device):
        moves.append((threading.current_thread(), device))
        return move(tensor, "meta")

    monkeypatch.setattr(connection, "resolve", torch.device)
    monkeypatch.setattr(torch.Tensor, "to", to)
    queue.put([block(1), torch.ones(2, dtype=torch.bfloat16)])
    assert [tensor.is_meta for tensor in take(queue, device)] == [True, True]
    assert moves == [(threading.current_thread(), torch.device(device))] * 2


@one_transport
def test_a_batch_that_was_prepared_ahead_is_moved_in_inference_mode(queue):
    queue.put(torch.ones(2, dtype=torch.bfloat16))
    with torch.inference_mode():
        assert TAKES["stack"](queue, "meta").is_meta


def test_xpu_means_the_callers_current_device(monkeypatch):
    monkeypatch.setattr(torch.xpu, "current_device", lambda: 3)
    monkeypatch.setattr(torch, "empty", lambda *_, device: None)
    assert [devices.resolve(name).index for name in ("xpu", "xpu:1")] == [3, 1]
