"""What sampling a table returns, and how the replies of its backend become that."""

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorbroker._errors import Finished, LimitExceeded
from tensorbroker.client.device import Staged
from tensorbroker.client.prefetch import Source
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.state import TableState
from tensorbroker.client.replay.streak import Streak
from tensorbroker.protocol import Call, integer, number
from tensorbroker.protocol.call import DONE
from tensorbroker.wire import CHUNK, SHARED, Array, Leaf, Revive, Schema, leaves

_AS_ARRAY, _AS_TENSOR = Leaf("numpy", "<f4", (), 4), Leaf("torch", "<f4", (), 4)
_MASK_AS_ARRAY, _MASK_AS_TENSOR = Leaf("numpy", "|b1", (), 1), Leaf("torch", "|b1", (), 1)


@dataclass(frozen=True, slots=True)
class Sample:
    """A batch from a table. All but `data` are tensors if the data holds any, else NumPy arrays."""

    data: Any
    ids: Any
    """int64, always on the CPU, for `update_priorities`."""
    weights: Any
    """float32 importance weights, of which the largest is 1."""
    probabilities: Any
    """float32: the chance that one draw had of picking each item."""

    @property
    def step_ids(self) -> Any:
        """In a sample of windows: int64, on the CPU, for `update`, and -1 after an episode's end. Else None."""

    @property
    def mask(self) -> Any:
        """In a sample of windows: false after an episode's end. Else None."""


@dataclass(frozen=True, slots=True)
class WindowSample(Sample):
    """A class of its own, so that any other sample has the same four fields in every release."""

    step_ids: Any = field()
    mask: Any = field()


class _Share(Call):
    """One of the batches that a call drew together. Draws are independent, so any rows of a sample are one too."""

    def __init__(self, whole: Callable[[], tuple[Schema, list[Array]]], rows: slice, call: Call) -> None:
        super().__init__(call.header)
        self.removals, self.doubtful, self.state, self.done = call.removals, call.doubtful, DONE, True
        self.origin, self._whole, self._rows = call, whole, rows

    def unpack(self) -> tuple[Schema, list[Array]]:
        schema, arrays = self._whole()
        arrays = [array[self._rows] for array in arrays]
        if (largest := arrays[1].max()) != 1:  # Importance weights are scaled by their own batch's largest.
            arrays[1] = arrays[1] / largest if largest else np.ones_like(arrays[1])
        return schema, arrays


class SampleSource(Source[Sample]):
    """`ahead` is how many batches an iterator keeps in flight.

    Its requests may overtake as many lingering updates, so a quick learner's batch lacks up to twice `ahead` of them.
    Small batches spend that allowance in another way: `ahead` are asked for at once, and overtake nothing. If the
    learner then slows down or flushes, single requests would have seen its updates, so those batches are dropped.
    """

    state: TableState

    def __init__(
        self, backend: Backend[Any], batch_size: int, beta: float | Callable[[], float], device: Any, ahead: int = 0
    ) -> None:
        self._backend, self.state = backend, backend.states[0]
        self.connection, self.carrier = backend.connection, backend.carrier
        self._fields = {"count": integer("the batch size", batch_size), **({"ahead": ahead} if ahead else {})}
        self._overtakes = ahead if ahead > 1 else 0  # This lets a quick learner's updates share a message.
        self._is_seeded = False
        self._is_small = False  # The last batch that came by itself cost less than its message.
        self._beta = beta if callable(beta) else number("beta", beta)
        self._delivery = self.connection.delivery(device)
        self.workers = 2 if len(backend.states) == 1 else 1  # Shards' parts are shuffled by one generator, in order.
        self._most_together = max(ahead, 1) if not callable(beta) and len(backend.states) == 1 else 1
        self._streak, self._flushes = Streak(), self.state.flushes
        self._joined = weakref.WeakSet[Call]()  # These ask for several batches, and were made in the present streak.

    def advance(self, deadline: float | None) -> None:
        try:
            self._backend.raise_failure()
        except Finished as failure:
            if "ahead" not in self._fields:
                raise
            self.state.inserts.fail(failure)  # An iterator would stop in silence, though perhaps only a reset came.
        table = self._backend.describe(deadline)
        self._is_seeded = table.is_seeded
        if self._most_together > 1:
            self._keep_pace(self._is_small and not (table.is_limited or table.is_seeded))
        if table.is_limited:
            self._backend.hurry_inserts()  # The batches that were asked for earlier may be waiting for them.

    def request(self) -> Call:
        beta = number("beta", self._beta()) if callable(self._beta) else self._beta
        call = self._backend.request({**self._fields, "beta": beta})
        if self._is_seeded:  # It must keep its place among this client's writes.
            self.state.last_request = call
        else:
            call.overtakes = self._overtakes
        return call

    def request_several(self, most: int) -> Call:
        call = self.request()
        call.header |= {"count": most * self._fields["count"], "ahead": 2}  # The broker counts requests, not batches.
        call.overtakes = 0
        self._joined.add(call)
        return call

    def split(self, call: Call) -> list[Call]:
        whole = functools.cache(functools.partial(self._backend.unpack, call, self.state.buffers.take))
        count = self._fields["count"]
        return [_Share(whole, slice(start, start + count), call) for start in range(0, call.header["count"], count)]

    def is_outdated(self, call: Call, deadline: float | None) -> bool:
        if super().is_outdated(call, deadline) or self._backend.is_outdated(call):
            self._start_singly()
            return True
        return isinstance(call, _Share) and call.origin not in self._joined

    def asked_too_much(self, call: Call) -> bool:
        if found := isinstance(call.error, LimitExceeded) and call.header["count"] > self._fields["count"]:
            self._start_singly()
        return found

    def handing_over(self, call: Call) -> None:
        self._streak.hand_over()

    def is_slow(self, call: Call) -> bool:
        return self._delivery.slow or self._backend.is_slow(call)

    def prepare(self, call: Call) -> Staged[Sample]:
        if isinstance(call, _Share):
            schema, (ids, weights, probabilities, *columns) = call.unpack()
        else:
            schema, (ids, weights, probabilities, *columns) = self._backend.unpack(call, self.state.buffers.take)
            self._is_small = self._most_together > 1 and not self.is_slow(call) and self._fits(call.received[0].size)
        leaf = _AS_TENSOR if schema.holds_tensors else _AS_ARRAY
        self.state.sampled_ids = ids = ids.copy()
        step_ids = columns.pop().copy() if len(columns) > len(schema.columns) else None
        if step_ids is not None and not (mask := step_ids >= 0).all():
            _blank(columns, ~mask)

        def build(revive: Revive) -> Sample:
            # These and the ids are copies, because users keep them for long, and a view would pin the whole batch.
            chances = revive(leaf, weights.copy()), revive(leaf, probabilities.copy())
            on_cpu = functools.partial(leaves.to_tensor, "<i8") if leaves.is_tensor(chances[0]) else np.asarray
            fields = schema.build(columns, revive), on_cpu(ids), *chances
            if step_ids is None:
                return Sample(*fields)
            return WindowSample(
                *fields, on_cpu(step_ids), revive(_MASK_AS_TENSOR if schema.holds_tensors else _MASK_AS_ARRAY, mask)
            )

        return self._delivery.stage(build)

    def _keep_pace(self, may_join: bool) -> None:
        if self._flushes != self.state.flushes:
            self._flushes = self.state.flushes
            self._streak.end()
        self._streak.come_back(within=self.state.updates.linger / self._most_together)
        if may_join and self._streak.is_quick:
            self.together = self._most_together
        elif self.together > 1:
            self.together = 1
            self._joined.clear()

    def _start_singly(self) -> None:
        """The table may be another, with larger items or a limiter."""
        self.together, self._is_small = 1, False
        self._joined.clear()

    def _fits(self, size: int) -> bool:
        return size < SHARED and size * self._most_together <= min(CHUNK, self.connection.status.limits.sample_bytes)


def _blank(columns: list[Array], padding: Array) -> None:
    for column in columns:
        column[padding] = b"" if column.dtype.hasobject else 0
