"""Writes of tensors that are on a device or have no pointer, against stand-ins."""

from collections.abc import Mapping

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tensorbroker._limits import CHUNK, SMALL, Limits
from tensorbroker.wire import codec, deferred
from tests.client.tensors import OnGpu, Wrapper, freed, lazy_device


@pytest.fixture
def downloads(monkeypatch):
    monkeypatch.setattr(OnGpu, "downloads", [], raising=False)
    return OnGpu.downloads


def published(client, source, **options):
    weights = client.weights("w")
    weights.publish(source, **options)
    return weights.subscribe().latest().data


@pytest.mark.parametrize(
    "hide",
    [lambda tensor: tensor.to(lazy_device()), Wrapper, lambda tensor: Wrapper(torch.cat([tensor, tensor])[2:])],
    ids=["lazy", "wrapper", "wrapper of a view"],
)
@pytest.mark.parametrize("cast", [None, "bfloat16"])
def test_tensors_with_no_pointer_are_each_published_and_tied_only_to_themselves(client, hide, cast):
    tensors = [hide(torch.full((2,), float(mark))) for mark in range(3)]
    tensors.append(tensors[1])
    assert [tensor.tolist() for tensor in published(client, tensors, cast=cast)] == [[0, 0], [1, 1], [2, 2], [1, 1]]
    assert len(codec.Flat(tensors, Limits(), tie=True).arrays) == 3


def test_a_tensor_that_takes_the_address_of_a_dead_one_is_not_tied_to_it():
    class Generated(Mapping):
        def __iter__(self):
            return iter(range(20))

        def __len__(self):
            return 20

        def __getitem__(self, key):
            return Wrapper(torch.full((2,), key))

    value = codec.copied(codec.Flat(Generated(), Limits(), tie=True).snapshot())
    assert [int(tensor[0]) for tensor in codec.decode(value, Limits()).values()] == list(range(20))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(1 << 20, device="meta"),
        lambda: freed(torch.ones(4)),
        lambda: freed(torch.ones(4)[2:]),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        torch.nn.UninitializedParameter,
    ],
    ids=["meta", "freed", "freed view", "nested", "uninitialized"],
)
def test_a_tensor_with_no_data_is_refused_by_its_path(client, make):
    with pytest.raises(tb.Invalid, match=r"'b': .* cannot be sent"):
        client.weights("w").publish({"a": torch.ones(2), "b": make()})
    assert client.weights("w").publish(torch.ones(1)) == 1


@pytest.mark.parametrize("size", [SMALL, CHUNK])
@pytest.mark.parametrize("cast", [None, "bfloat16"])
def test_a_device_tensor_is_copied_straight_into_the_snapshot(downloads, size, cast):
    source = torch.randn(size // 2)
    flat = codec.Flat([source.as_subclass(OnGpu), np.arange(3)], Limits(), tie=True, cast=cast)
    assert downloads == []
    value = flat.snapshot()
    (host,) = downloads
    assert np.shares_memory(host.view(torch.uint8).numpy(), value.frames[0])
    assert torch.equal(codec.decode(value, Limits())[0], source.bfloat16() if cast else source)


@pytest.mark.parametrize("cast", [None, "float16"])
def test_awkward_device_tensors_arrive_whole_in_blocks(connect, shm, downloads, monkeypatch, cast):
    monkeypatch.setattr(deferred, "_BLOCK", 50_000)
    sources = [torch.randn(300, 500).T, torch.tensor(2.5), torch.ones(0, 3), torch.arange(3), torch.ones(2).bfloat16()]
    found = published(connect(shm=shm), [source.as_subclass(OnGpu) for source in sources], cast=cast)
    expected = [source.half() if cast and source.dtype == torch.float32 else source for source in sources]
    assert codec.same(found, expected)
    assert all(host is not None and host.numel() <= 50_000 for host in downloads)


def test_reserve_reads_only_the_form_of_like(client, downloads):
    queue, like = client.queue("q", capacity=1), {"obs": torch.zeros(2, 3, dtype=torch.bfloat16).as_subclass(OnGpu)}
    with queue.reserve(like=like) as out:
        out["obs"].fill_(2)
    assert downloads == []
    assert torch.equal(queue.pop()["obs"], torch.full((2, 3), 2, dtype=torch.bfloat16))


def test_a_device_tensor_may_replace_a_leaf_of_a_reservation(client, downloads):
    queue = client.queue("q", capacity=1)
    with queue.reserve(like={"obs": torch.zeros(3)}) as out:
        out["obs"] = torch.ones(3).as_subclass(OnGpu)
    assert queue.pop()["obs"].tolist() == [1, 1, 1]
