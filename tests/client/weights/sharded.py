"""One rank of the tests of DTensors. Every rank runs the same cases in order, and prints the name of each."""

import copy
import datetime
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorbroker as tb
from tensorbroker.wire import codec
from tests.helpers import peak_memory, stats_of, until

TOKENS = torch.arange(12).reshape(3, 4)
CASES = []


def case(function):
    CASES.append(function)


class Net(nn.Module):
    """Its sides do not divide by the number of ranks, and one tensor has fewer rows than there are ranks."""

    def __init__(self, seed, width=64):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.head = nn.Embedding(601, width), nn.Linear(width, 601, bias=False)
        self.block = nn.Sequential(nn.Linear(width, 512), nn.ReLU(), nn.Linear(512, width))
        self.value, self.head.weight, self.note = nn.Linear(width, 1), self.embed.weight, {"seed": seed}
        self.register_buffer("steps", torch.tensor(seed))

    def forward(self, tokens):
        hidden = self.block(self.embed(tokens))
        return self.head(hidden) + self.value(hidden)


class Noting(Net):
    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note


def sharded(net, mesh=None):
    fully_shard(net.block, mesh=mesh or LINE)
    return fully_shard(net, mesh=mesh or LINE)


def whole(net):
    return {key: each.full_tensor() if isinstance(each, DTensor) else each for key, each in net.state_dict().items()}


def agree(thing):
    """What this rank has, once every rank is known to have the same."""
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, thing)
    assert found == [thing] * len(found), found
    return thing


def publish_once(weights, tree):
    if dist.get_rank() == 0:
        weights.publish(tree)
    dist.barrier()


@case
def rank_0_sends_one_version_in_which_ties_hold(weights):
    net = sharded(Net(1))
    net(TOKENS).sum().backward()
    torch.optim.AdamW(net.parameters()).step()
    with torch.no_grad():
        net(TOKENS)  # This leaves the outermost module's parameters whole.
    assert agree(weights.publish(net, meta={"step": 1})) == 1
    assert agree(weights.publish({"net": net.state_dict()}, version=5)) == 5
    state, newest = whole(net), weights.subscribe().latest(5).data["net"]
    assert (codec.same(newest, state), newest["head.weight"] is newest["embed.weight"]) == (True, True)
    assert stats_of(weights)["publishes"] == 2


@case
def a_cast_and_deltas_apply(weights):
    net = sharded(Net(1))
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-6)
    for _ in range(3):
        net(TOKENS).sum().backward()
        optimizer.step()
        version = weights.publish(net, cast="bfloat16", delta=True)
        wanted = {key: each.bfloat16() if each.is_floating_point() else each for key, each in whole(net).items()}
        assert codec.same(weights.subscribe().latest(version).data, wanted)
        dist.barrier()
    assert stats_of(weights)["deltas"] == 2


@case
def each_rank_fills_its_own_shards_and_only_rank_0_fetches(weights):
    net, subscriber = sharded(Noting(0)), weights.subscribe(only="net", push=False)
    assert agree(subscriber.load_into(net)) is None
    dist.barrier()
    for version in 1, 2:
        source = Noting(version)
        publish_once(weights, {"other": np.zeros(100_000), "net": source})
        assert agree(subscriber.load_into(net, wait=True)) == subscriber.version == version
        assert agree(subscriber.load_into(net)) is None
        with torch.no_grad():
            torch.testing.assert_close(net(TOKENS), source(TOKENS))
        assert (net.note, net.head.weight is net.embed.weight) == ({"seed": version}, True)
    assert (codec.same(whole(net), source.state_dict()), stats_of(weights)["fetches"]) == (True, 2)
    net(TOKENS).sum().backward()


@case
def ranks_get_one_version_however_fast_they_come(weights):
    net, subscriber = sharded(Net(0)), weights.subscribe()
    for version in range(1, 6):
        if dist.get_rank() == dist.get_world_size() - 1:
            weights.publish(Net(version), cast="bfloat16")
        if loaded := agree(subscriber.load_into(net, wait=version == 1)):
            assert torch.equal(whole(net)["embed.weight"], Net(loaded).embed.weight.bfloat16().float())


@case
def a_model_that_is_sharded_after_a_load_is_still_loaded(weights):
    net, subscriber = Net(0), weights.subscribe()
    publish_once(weights, Net(1))
    subscriber.load_into(net, wait=True)
    sharded(net)
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        weights.publish(Net(2))  # This rank knows of it at once, and the others may not.
    while agree(subscriber.load_into(net)) != 2:
        pass
    assert codec.same(whole(net), Net(2).state_dict())
    until(lambda: (stats_of(weights)["subscribers"], stats_of(weights)["lag"]) == (dist.get_world_size(), 0))


@case
def other_ranks_keep_none_of_the_tensors_that_they_do_not_load(weights):
    net = sharded(Net(0))
    if dist.get_rank() == 0:
        weights.publish(Net(1).state_dict() | {f"other{n}": np.ones(1 << 19) for n in range(50)})
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = peak_memory()
    assert weights.subscribe().load_into(net, wait=True, strict=False) == 1
    assert dist.get_rank() == 0 or peak_memory() - before < 100e6


@case
def meshes_of_two_dimensions_work(weights):
    grid = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))

    def both_ways(net):
        parallelize_module(net.block, grid["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        return sharded(net, grid["data"])

    subscriber = weights.subscribe()
    for seed, (source, target) in enumerate([(both_ways, lambda net: sharded(net, grid)), (sharded, both_ways)], 1):
        assert agree(weights.publish(source(Net(seed)))) == seed
        net = target(Net(0))
        assert agree(subscriber.load_into(net, wait=True)) == seed
        assert codec.same(whole(net), Net(seed).state_dict())


@case
def a_tree_of_dtensors_on_some_of_the_ranks_needs_no_others(weights):
    pair = dist.DeviceMesh("cpu", [dist.get_world_size() - 2, dist.get_world_size() - 1])
    if pair.get_coordinate() is not None:
        data = torch.arange(15).reshape(3, 5)
        weights.publish([distribute_tensor(data, pair, [Shard(1)]), "text", torch.zeros(0), data + 1])
        zeros = [distribute_tensor(data * 0.0, pair, [how]) for how in (Replicate(), Shard(0))]
        target = [zeros[0], "", torch.zeros(0), zeros[1]]
        assert weights.subscribe().load_into(target, wait=True) == 1
        assert codec.same([zeros[0].full_tensor(), target[1], zeros[1].full_tensor()], [data + 0.0, "text", data + 1.0])


def refusal(kind, call, *arguments, **options):
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    return agree(str(caught.value))


@case
def every_rank_gets_the_same_error_and_nothing_is_written(weights):
    net, subscriber, is_last = sharded(Net(0)), weights.subscribe(), dist.get_rank() == dist.get_world_size() - 1
    before = copy.deepcopy(whole(net))
    assert "nobody has published" in refusal(tb.Timeout, subscriber.load_into, net, wait=True, timeout=0.01)
    publish_once(weights, {"net": Net(1, width=32), "extra": np.ones(1)})
    misfit = refusal(tb.Invalid, subscriber.load_into, {"net": net}, wait=True, strict=False)
    assert "(601, 32) in the weights, but float32 (601, 64) in the target" in misfit

    weights.publish({"net": sharded(Net(1)), "extra": np.ones(1)})
    extra = np.zeros(1)
    extra.flags.writeable = not is_last
    assert "'extra' is read-only" in refusal(tb.Invalid, subscriber.load_into, {"net": net, "extra": extra}, wait=True)
    assert (codec.same(whole(net), before), extra[0]) == (True, 0)

    assert "would not move it forward" in refusal(tb.Invalid, weights.publish, net, version=1)
    assert "cannot be sent" in refusal(tb.Invalid, weights.publish, {"net": net, "bad": object()})
    assert "cast must be" in refusal(tb.Invalid, weights.publish, net, cast="int8" if is_last else None)
    assert "differ in their names" in refusal(tb.Invalid, weights.publish, {"last" if is_last else "net": net})
    assert agree(weights.publish(net)) == 3


if __name__ == "__main__":
    address, namespace, shm, rank, size = sys.argv[1:]
    torch.set_num_threads(1)
    with tb.connect(address, namespace=namespace, shm=shm == "True") as client:
        store, patience = client.store("group").as_torch_store(), datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=int(rank), world_size=int(size), timeout=patience)
        LINE = init_device_mesh("cpu", (int(size),))
        for function in CASES:
            function(client.weights(function.__name__))
            dist.barrier()
            print(function.__name__)
        dist.destroy_process_group()
