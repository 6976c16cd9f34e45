"""Delivers results to a device. On CUDA they go through recycled pinned buffers, and are copied on a side stream.

A pinned buffer is reused only once the event behind its copy has completed. The consumer's stream waits for that
event, and `record_stream` keeps the allocator from reusing a tensor that the consumer's kernels have yet to read.

Any other device is used only by the consumer's thread. MPS can crash when two threads use it, and each thread has its
own current XPU device and stream.
"""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import Array, Leaf, Revive, as_sent, leaves

T = TypeVar("T")

_BATCHES_IN_FLIGHT = 4


class Staged(NamedTuple, Generic[T]):
    """A result that may still be on its way. `claim` hands it to the thread that will use it."""

    result: T
    synchronize: Callable[[], None] | None = None

    def claim(self) -> T:
        if self.synchronize is not None:
            self.synchronize()
        return self.result


class Delivery:
    """Builds results with one way of reviving leaves. A `slow` delivery is worth a thread when prefetching."""

    def __init__(self, revive: Revive, *, slow: bool = False) -> None:
        self._revive, self.slow = revive, slow

    def stage(self, build: Callable[[Revive], T]) -> Staged[T]:
        return Staged(build(self._revive))


class OnClaim(Delivery):
    """Builds results on the host, on any thread. The thread that claims one moves its tensors to the device."""

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device, self.slow = torch, device, False

    def stage(self, build: Callable[[Revive], T]) -> Staged[T]:
        tensors = []

        def keep(tensor: Any) -> Any:
            tensors.append(tensor)
            return tensor

        def move() -> None:
            for tensor in tensors:
                if (moved := tensor.to(self._device)) is not tensor:
                    self._torch.utils.swap_tensors(tensor, moved)  # The result already holds `tensor`.

        return Staged(build(_arrays_through(keep)), move)


class StagingPool:
    """The host buffers of a few batches, under `ToCuda`'s lock. `take` waits if too many batches are in flight."""

    def __init__(self, allocate: Callable[[int], Any]) -> None:
        self._allocate = allocate
        self._free: list[Any] = []
        self._taken: list[Any] = []
        self._widest = 1  # This is the most buffers that one batch has taken.
        self._busy: deque[tuple[Any, list[Any]]] = deque()

    def take(self, size: int) -> Any:
        while self._busy and (len(self._busy) >= _BATCHES_IN_FLIGHT or self._busy[0][0].query()):
            event, buffers = self._busy.popleft()
            event.synchronize()
            self._widest = max(self._widest, len(buffers))
            self._free = (self._free + buffers)[-_BATCHES_IN_FLIGHT * self._widest :]
        capacity = 1 << max(size - 1, 0).bit_length()
        index = next((index for index, buffer in enumerate(self._free) if len(buffer) == capacity), None)
        self._taken.append(self._allocate(capacity) if index is None else self._free.pop(index))
        return self._taken[-1][:size]

    def release_after(self, event: Any) -> None:
        """All the buffers taken since the last call are in use until this event."""
        if self._taken:
            self._busy.append((event, self._taken))
            self._taken = []


class ToCuda(Delivery):
    """A side stream and its pinned buffers. Any thread may stage a result, under the lock."""

    def __init__(self, torch: Any, device: Any) -> None:
        self._torch, self._device, self.slow = torch, device, True
        self._stream = torch.cuda.Stream(device)
        self._pool = StagingPool(lambda size: torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True))
        self._lock = threading.Lock()

    def stage(self, build: Callable[[Revive], T]) -> Staged[T]:
        cuda, tensors = self._torch.cuda, []

        def upload(tensor: Any) -> Any:
            if tensor.numel():
                pinned = self._pool.take(tensor.nbytes).view(tensor.dtype).view(tensor.shape)
                tensor = pinned.copy_(tensor)
            tensors.append(tensor.to(self._device, non_blocking=True))
            return tensors[-1]

        with self._lock, cuda.device(self._device), cuda.stream(self._stream):
            try:
                result = build(_arrays_through(upload))
            finally:
                event = self._stream.record_event()
                self._pool.release_after(event)

        def synchronize() -> None:
            stream = cuda.current_stream(self._device)
            stream.wait_event(event)
            for tensor in tensors:
                tensor.record_stream(stream)

        return Staged(result, synchronize)


def resolve(device: Any) -> Any:
    """The torch.device that a user means, with its index. A bad device raises here, before any data is taken."""
    try:
        import torch

        found = torch.device(device)
        if found.type in ("cuda", "xpu") and found.index is None:  # Each thread has a current device of its own.
            found = torch.device(found.type, getattr(torch, found.type).current_device())
        torch.empty(0, device=found)
    except (ImportError, RuntimeError, TypeError, AssertionError) as error:
        raise Invalid(f"device={quote(device)} cannot be used: {str(error).splitlines()[0]}") from None
    return found


def delivery_to(device: Any) -> Delivery:
    import torch

    if device.type == "cuda":
        return ToCuda(torch, device)
    return Delivery(_arrays_through(lambda tensor: tensor)) if device.type == "cpu" else OnClaim(torch, device)


def _arrays_through(move: Callable[[Any], Any]) -> Revive:
    def revive(leaf: Leaf, array: Array) -> Any:
        return move(leaves.to_tensor(leaf.dtype, array)) if leaf.kind in ("numpy", "torch") else as_sent(leaf, array)

    return revive
