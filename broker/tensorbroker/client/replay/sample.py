"""What sampling a table returns, and how the replies of its backend become that."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorbroker._errors import Finished
from tensorbroker.client.device import Staged
from tensorbroker.client.prefetch import Source
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.state import TableState
from tensorbroker.protocol import Call, integer, number
from tensorbroker.wire import Array, Leaf, Revive, leaves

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


class SampleSource(Source[Sample]):
    """`ahead` is how many batches an iterator keeps in flight."""

    state: TableState

    def __init__(
        self, backend: Backend[Any], batch_size: int, beta: float | Callable[[], float], device: Any, ahead: int = 0
    ) -> None:
        self._backend, self.state = backend, backend.states[0]
        self.connection, self.carrier = backend.connection, backend.carrier
        self._fields = {"count": integer("the batch size", batch_size), **({"ahead": ahead} if ahead else {})}
        self._overtakes = ahead if ahead > 1 else 0  # This lets a quick learner's updates share a message.
        self._is_seeded = False
        self._beta = beta if callable(beta) else number("beta", beta)
        self._delivery = self.connection.delivery(device)

    def advance(self, deadline: float | None) -> None:
        try:
            self._backend.raise_failure()
        except Finished as failure:
            if "ahead" not in self._fields:
                raise
            self.state.inserts.fail(failure)  # An iterator would stop in silence, though perhaps only a reset came.
        table = self._backend.describe(deadline)
        self._is_seeded = table.is_seeded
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

    def is_outdated(self, call: Call, deadline: float | None) -> bool:
        return super().is_outdated(call, deadline) or self._backend.is_outdated(call)

    def is_slow(self, call: Call) -> bool:
        return self._delivery.slow or self._backend.is_slow(call)

    def prepare(self, call: Call) -> Staged[Sample]:
        schema, (ids, weights, probabilities, *columns) = self._backend.unpack(call, self.state.buffers.take)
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


def _blank(columns: list[Array], padding: Array) -> None:
    for column in columns:
        column[padding] = b"" if column.dtype.hasobject else 0
