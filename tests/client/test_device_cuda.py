"""The GPU feed and CUDA sources, on a real GPU."""

import numpy as np
import pytest
import torch

import tensorbroker as tb
from tests.helpers import PATIENCE, client_on_each_transport, in_thread, run_script, stats_of
from tests.shm.helpers import CHUNKED, block, mark_of, without_gc

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

client = client_on_each_transport


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=8)


def keep_the_stream_busy():
    square = torch.ones(2048, 2048, device="cuda")
    for _ in range(8):
        square = square @ square / 2048


def test_get_and_pop_deliver_awkward_tensors_bit_for_bit(queue):
    sent = [torch.randn(300_000).bfloat16(), torch.tensor(3), torch.empty(0, 2), torch.tensor([True, False])]
    queue.put(sent)
    queue.put(sent)
    with queue.get(device="cuda") as first:
        for item in first, queue.pop(device="cuda:0"):
            assert all(got.is_cuda and torch.equal(got.cpu(), own) for got, own in zip(item, sent, strict=True))


@pytest.mark.parametrize("own_stream", [False, True])
def test_batches_are_whole_when_the_consumers_kernels_run_late(queue, own_stream):
    producer = in_thread(lambda: [queue.put(block(mark, CHUNKED)) for mark in range(64)])
    extremes = []
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None), queue.batches(2, device="cuda") as batches:
        for _ in range(32):
            batch = next(batches)
            keep_the_stream_busy()
            extremes.append(torch.stack(batch.aminmax(dim=1), dim=1))
            del batch
        assert torch.cat(extremes).tolist() == [[mark, mark] for mark in range(64)]
    producer.result(PATIENCE)


def test_device_memory_stays_flat(queue):
    producer = in_thread(lambda: [queue.put(block(mark, CHUNKED)) for mark in range(64)])
    before = torch.cuda.memory_allocated()
    with without_gc(), queue.batches(1, device="cuda") as batches:
        for _ in range(64):
            next(batches)
            assert torch.cuda.memory_allocated() - before <= 8 * CHUNKED
    producer.result(PATIENCE)


def test_samples_arrive_on_the_gpu_and_take_priorities_from_it(client):
    replay = client.replay("r", capacity=2, alpha=1.0)
    replay.insert({"obs": np.stack([block(0), block(1)])}, torch.ones(2, device="cuda"))
    with replay.batches(64, device="cuda") as batches:
        sample = next(batches)
    assert (sample.data["obs"].is_cuda, sample.weights.is_cuda, sample.ids.is_cuda) == (True, True, False)
    replay.update_priorities(sample.ids, sample.data["obs"][:, 0].float().requires_grad_())
    replay.flush()
    assert mark_of(replay.sample(16, device="cuda").data["obs"].cpu()) == 1


def test_windows_are_written_from_the_gpu_sampled_to_it_and_updated_from_it(client):
    replay = client.replay("r", capacity=8, length=4, stride=4, pad=True, ragged="tokens")
    with replay.stream() as stream:
        for time in 1, 2:
            step = {"latent": torch.full((3,), float(time), device="cuda"), "tokens": torch.arange(time, device="cuda")}
            stream.add({**step, "mission": "go"}, last=torch.tensor(time == 2, device="cuda"))
    with replay.batches(1, device="cuda") as batches:
        sample = next(batches)
    assert (sample.mask.is_cuda, sample.data["tokens"][0][1].is_cuda, sample.step_ids.is_cuda) == (True, True, False)
    assert (sample.data["tokens"][0][1].tolist(), sample.data["mission"][0][:2]) == ([0, 1], ["go", "go"])
    replay.update(sample.step_ids.cuda(), {"latent": sample.data["latent"].requires_grad_() + 1})
    assert replay.sample(1).data["latent"][0, :, 0].tolist() == [2, 3, 0, 0]


def test_every_write_takes_a_cuda_tensor_as_its_pending_kernels_leave_it(client, queue):
    store, replay, weights = client.store(), client.replay("r", capacity=1), client.weights("w")
    routes = [
        (queue.put, queue.pop),
        (lambda tensor: store.update(k=tensor), lambda: store["k"]),
        (lambda tensor: store.add("sum", tensor), lambda: store["sum"]),
        (lambda tensor: replay.insert(tensor[None]), lambda: replay.sample(1).data),
        (weights.publish, lambda: weights.subscribe().latest().data),
    ]
    source = torch.zeros(512, 512, device="cuda").T
    for write, read in routes:
        keep_the_stream_busy()
        write(source.fill_(1))
        source.fill_(2)
        result = read()
        assert (result.device.type, mark_of(result)) == ("cpu", 1)


def test_reserve_like_a_cuda_tensor_is_filled_from_the_gpu(queue):
    source = torch.full((512, 512), 3, device="cuda")
    with queue.reserve(like=source) as out:
        out.copy_(source)
    assert mark_of(queue.pop()) == 3


def test_reserve_does_not_download_like(queue):
    like = torch.zeros(512, 512, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with queue.reserve(like=like) as out:
            out.fill_(3)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert mark_of(queue.pop()) == 3


@pytest.mark.parametrize("cast", [None, torch.bfloat16, torch.float16], ids=str)
def test_publish_copies_straight_from_the_gpu(client, monkeypatch, cast):
    source, weights = torch.randn(5000, 4000, device="cuda").T, client.weights("w")
    with monkeypatch.context() as patch:
        for temporary in "cpu", "numpy":
            patch.setattr(torch.Tensor, temporary, lambda *_, **__: pytest.fail("a second copy was made on the host"))
        weights.publish([source, source], cast=cast)
    assert all(torch.equal(got, source.to(cast or source.dtype).cpu()) for got in weights.subscribe().latest().data)


def test_a_target_on_the_gpu_that_cannot_be_filled_is_untouched(client):
    target, weights = torch.zeros(2, 2, device="cuda"), client.weights("w")
    weights.publish([torch.ones(2, 2), torch.zeros(2, 2)])
    for last in target.T, torch.zeros(2, device="cuda").expand(2, 2), target.to_sparse():
        with pytest.raises(tb.Invalid, match="'1'"):
            weights.subscribe().load_into([target, last], wait=True)
    assert not target.any()


def test_a_graph_is_captured_while_batches_are_prefetched(queue):
    graph, static = torch.cuda.CUDAGraph(), torch.zeros(4, device="cuda")
    queue.put(block(0))
    with queue.batches(1, device="cuda") as batches:
        next(batches)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            queue.put(block(1))
            static += 1
        graph.replay()
        assert (mark_of(next(batches).cpu()), static.tolist()) == (1, [1] * 4)


@pytest.mark.parametrize(("learner", "actor"), [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_load_into_fills_a_module_where_it_is(client, learner, actor):
    source, target = torch.nn.Linear(512, 512, device=learner), torch.nn.Linear(512, 512, device=actor)
    address, weights = target.weight.data_ptr(), client.weights("w")
    weights.publish(source)
    assert weights.subscribe().load_into(target, wait=True) == 1
    assert target.weight.data_ptr() == address
    assert torch.equal(target.weight.cpu(), source.weight.cpu())


def test_the_feed_works_in_inference_mode_and_with_cuda_as_the_default_device(queue):
    for mark in range(3):
        queue.put(block(mark))
    with torch.inference_mode(), torch.device("cuda"):
        assert mark_of(queue.pop(device="cuda").cpu()) == 0
    assert [mark_of(queue.pop(device="cuda").cpu()) for _ in range(2)] == [1, 2]


def test_a_producer_creates_no_cuda_context(client, shared_broker, namespace):
    client.weights("w").publish(torch.nn.Linear(512, 512, device="cuda"))
    script = """
        import sys, torch, tensorbroker as tb
        with tb.connect(sys.argv[1], namespace=sys.argv[2]) as client:
            policy = torch.nn.Linear(512, 512)
            client.weights("w").subscribe().load_into(policy, wait=True)
            client.queue("q", capacity=8).put(policy.weight)
        print(torch.cuda.is_initialized())
    """
    assert run_script(script, shared_broker.address, namespace).stdout == "False\n"


@pytest.mark.parametrize("cast", [None, torch.bfloat16], ids=str)
def test_deltas_go_from_one_gpu_model_to_another(client, cast):
    source, weights = {"w": torch.randn(3000, 2000, device="cuda")}, client.weights("w")
    target, subscriber = {"w": torch.zeros_like(source["w"], dtype=cast)}, weights.subscribe()
    for version in 1, 2, 3:
        source["w"][version] += 1
        weights.publish(source, cast=cast, delta=True)
        assert subscriber.load_into(target, wait=True) == version
        assert torch.equal(target["w"], source["w"].to(cast))
    assert stats_of(weights)["deltas"] == 2


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_another_librarys_array_is_written_from_the_gpu(queue, monkeypatch, library):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    queue.put({"x": pytest.importorskip(library).arange(6, dtype="float32").reshape(2, 3).T})
    assert queue.pop()["x"].tolist() == [[0, 3], [1, 4], [2, 5]]


def test_a_sharded_model_is_published_and_loaded_under_nccl(shared_broker, namespace):
    script = """
        import sys, torch, torch.distributed as dist, tensorbroker as tb
        from torch.distributed.fsdp import fully_shard
        with tb.connect(sys.argv[1], namespace=sys.argv[2]) as client:
            torch.cuda.set_device(0)
            dist.init_process_group("nccl", store=client.store("group").as_torch_store(), rank=0, world_size=1)
            source, target = (fully_shard(torch.nn.Linear(512, 512, device="cuda")) for _ in range(2))
            client.weights("w").publish(source)
            version = client.weights("w").subscribe().load_into(target, wait=True)
            print(version, torch.equal(source.weight.full_tensor(), target.weight.full_tensor()))
            dist.destroy_process_group()
    """
    assert run_script(script, shared_broker.address, namespace).stdout.endswith("1 True\n")
