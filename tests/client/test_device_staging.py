"""The lifetime of staging buffers, on the CPU, against a stand-in for CUDA whose copies run as late as they may."""

import contextlib
import types
import weakref

import numpy as np
import pytest
import torch

from tensorbroker.client import connection
from tensorbroker.client.device import StagingPool, ToCuda
from tests.helpers import in_thread, until
from tests.shm.helpers import block, mark_of, without_gc


class Event:
    def __init__(self, done=False):
        self.done = done

    def query(self):
        return self.done

    def synchronize(self):
        self.done = True


@pytest.fixture
def allocated():
    return []


@pytest.fixture
def pool(allocated):
    def allocate(size):
        allocated.append(size)
        return np.empty(size, np.uint8)

    return StagingPool(allocate)


def stage(pool, sizes, event):
    buffers = [pool.take(size) for size in sizes]
    pool.release_after(event)
    return buffers


def test_the_buffers_of_one_batch_are_apart_and_of_the_size_asked_for(pool):
    stage(pool, [100], Event(done=True))
    first, second, third = stage(pool, [100, 100, 1], Event())
    assert (len(first), len(second), len(third)) == (100, 100, 1)
    assert not np.shares_memory(first, second)


def test_a_buffer_is_reused_only_once_its_event_has_completed(pool):
    event = Event()
    (first,) = stage(pool, [100], event)
    (second,) = stage(pool, [100], Event())
    assert not (event.done or np.shares_memory(first, second))
    event.done = True
    assert np.shares_memory(first, pool.take(100))


def test_a_slow_device_is_waited_for_and_memory_stays_bounded(pool, allocated):
    staged = []
    for _ in range(50):
        (buffer,) = stage(pool, [100], event := Event())
        assert all(earlier.done for old, earlier in staged if np.shares_memory(old, buffer))
        staged.append((buffer, event))
    assert len(allocated) <= 5


def test_buffers_of_sizes_that_are_no_longer_used_are_let_go(pool):
    old = weakref.ref(stage(pool, [1 << 20], Event(done=True))[0].base)
    for power in range(16):
        stage(pool, [1 << power], Event(done=True))
    assert old() is None


def test_two_feeds_of_unlike_batches_both_recycle(pool, allocated):
    for _ in range(10):
        stage(pool, [100] * 20, Event(done=True))
        stage(pool, [5000], Event(done=True))
    assert len(allocated) == 21


class Cuda:
    """The part of torch that the feed uses, with one side stream. A copy runs only once something waits for it."""

    def __init__(self):
        self.pinned, self.uploads, self.recorded = [], [], []
        self._copies, self._done, self._on_side_stream = [], 0, False
        self.consumer = types.SimpleNamespace(wait_event=lambda event: self._waited.append(event))
        self._waited = []
        cuda = self

        class Pinned(torch.Tensor):
            def to(self, device, non_blocking=False):
                assert non_blocking and cuda._on_side_stream
                target = torch.full(self.shape, -1, dtype=self.dtype, device="cpu")
                target.record_stream = cuda.recorded.append
                cuda.uploads.append(weakref.ref(target))
                cuda._copies.append((target.numpy(), self.as_subclass(torch.Tensor).numpy()))
                return target

        self._pinned_type = Pinned

    def __getattr__(self, name):
        return self if name == "cuda" else getattr(torch, name)

    def empty(self, *shape, pin_memory, **options):
        buffer = torch.empty(*shape, **options)
        assert pin_memory and buffer.device.type == "cpu", "only CPU tensors can be pinned"
        self.pinned.append(len(buffer))
        return buffer.as_subclass(self._pinned_type)

    def Stream(self, device):
        return self

    def device(self, device):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        self._on_side_stream = True
        yield
        self._on_side_stream = False

    def current_stream(self, device):
        return self.consumer

    def record_event(self):
        end = len(self._copies)
        return types.SimpleNamespace(query=lambda: self._done >= end, synchronize=lambda: self._run(end))

    def compute(self):
        """Runs what the consumer's stream has been told to wait for, and no more."""
        for event in self._waited:
            event.synchronize()

    def _run(self, end):
        for target, source in self._copies[self._done : end]:
            target[...] = source
        self._done = max(self._done, end)


@pytest.fixture
def cuda(monkeypatch):
    """Makes `device="cpu"` take the path of a GPU."""
    cuda = Cuda()
    monkeypatch.setattr(connection, "delivery_to", lambda device: ToCuda(cuda, device))
    return cuda


@pytest.fixture
def queue(client):
    return client.queue("q", capacity=32)


@pytest.mark.parametrize("collate", ["stack", "list", np.stack], ids=["stack", "list", "function"])
def test_late_copies_deliver_every_batch_through_a_few_buffers(queue, cuda, collate):
    for mark in range(24):
        queue.put(block(mark))
    with queue.batches(1, collate=collate, device="cpu") as batches:
        taken = [next(batches)[0] for _ in range(24)]
    cuda.compute()
    assert list(map(mark_of, taken)) == list(range(24))
    assert 0 < len(cuda.pinned) <= 5


def test_the_consumers_stream_waits_for_the_copy_and_is_recorded_on_every_tensor(queue, cuda):
    queue.put([block(1), np.array(2.0), "text"])
    large, scalar, _ = queue.pop(device="cpu")
    assert mark_of(large) == -1
    cuda.compute()
    assert (mark_of(large), scalar.item(), cuda.recorded) == (1, 2, [cuda.consumer] * 2)


def test_a_sample_is_staged_but_for_its_ids(client, cuda):
    replay = client.replay("r", capacity=1)
    replay.insert({"obs": block(3)[None]})
    sample = replay.sample(2, device="cpu")
    cuda.compute()
    assert (mark_of(sample.data["obs"]), sample.weights.tolist(), len(cuda.uploads)) == (3, [1, 1], 3)


def test_prefetch_uploads_before_the_consumer_asks(queue, cuda):
    for mark in range(3):
        queue.put(block(mark))
    with queue.batches(1, prefetch=2, collate="list", device="cpu") as batches:
        next(batches)
        until(lambda: len(cuda.uploads) == 3)
        assert len(cuda.recorded) == 1


def test_threads_that_share_a_device_get_their_own_data(queue, cuda):
    for mark in range(24):
        queue.put(block(mark))
    futures = [in_thread(lambda: [queue.pop(device="cpu") for _ in range(8)]) for _ in range(3)]
    taken = [item for future in futures for item in future.result()]
    cuda.compute()
    assert sorted(map(mark_of, taken)) == list(range(24))


@pytest.mark.parametrize("collate", ["stack", "list", np.stack], ids=["stack", "list", "function"])
def test_a_batch_that_is_dropped_frees_its_device_memory_without_the_cycle_collector(queue, cuda, collate):
    for mark in range(8):
        queue.put(block(mark))
    with without_gc():
        with queue.batches(1, collate=collate, device="cpu") as batches:
            for _ in range(8):
                next(batches)
        assert [upload() is None for upload in cuda.uploads] == [True] * 8


def test_buffers_first_used_in_inference_mode_can_be_reused_outside_it(queue, cuda):
    for mark in range(2):
        queue.put(block(mark))
    with torch.inference_mode():
        queue.pop(device="cpu")
    cuda.compute()
    item = queue.pop(device="cpu")
    cuda.compute()
    assert (mark_of(item), len(cuda.pinned)) == (1, 1)


def test_buffers_are_on_the_host_whatever_torchs_default_device(queue, cuda):
    queue.put(block(1))
    with torch.device("meta"):
        item = queue.pop(device="cpu")
    cuda.compute()
    assert mark_of(item) == 1
