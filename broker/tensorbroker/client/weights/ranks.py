"""The processes that share a model's DTensors, and how they agree. They exchange only bytes, so nothing is pickled."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from tensorbroker._errors import BY_NAME, Error, Invalid, quote
from tensorbroker.client.weights.state_dict import as_tree, is_module
from tensorbroker.wire import Array, header
from tensorbroker.wire.tree import find_arrays

_ROW, _LENGTH = 4096, 2  # Each rank's outcome takes so many bytes, of which the first few give its length.


def may_be_sharded() -> bool:
    """Whether this process could hold a DTensor. It costs next to nothing, and imports nothing."""
    return "torch.distributed.tensor" in sys.modules and bool(sys.modules["torch.distributed"].is_initialized())


def is_dtensor(thing: object) -> bool:
    return isinstance(thing, sys.modules["torch.distributed.tensor"].DTensor)


def ranks_of(tree: Any) -> "Ranks | None":
    """Those of the largest mesh among the DTensors of a module or a tree, if it has any."""
    if not (may_be_sharded() and any(map(_is_sharded, find_arrays(tree, is_module)))):
        return None
    meshes = [leaf.device_mesh for leaf in find_arrays(as_tree(tree), is_dtensor) if is_dtensor(leaf)]
    if any(mesh.get_coordinate() is None for mesh in meshes):
        raise Invalid("this rank is outside the mesh of a DTensor; only the ranks of that mesh may pass it")
    return Ranks(max(meshes, key=lambda mesh: mesh.size())) if meshes else None


def _is_sharded(thing: Any) -> bool:
    """After a forward pass, FSDP may have left a module with whole parameters. Its state still has DTensors."""
    if not is_module(thing):
        return is_dtensor(thing)
    has_fsdp = any(hasattr(each, "_get_fsdp_state") for each in thing.modules())
    return has_fsdp or any(map(is_dtensor, (*thing.parameters(), *thing.buffers())))


class Ranks:
    """Every method is a collective of the mesh. Only its first rank talks to the broker."""

    def __init__(self, mesh: Any) -> None:
        self._mesh, self._torch = mesh, sys.modules["torch"]
        self.is_first = not any(mesh.get_coordinate())

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's small result. If the work raises on any, they all raise the same error."""
        cause = None
        outcome: tuple[str | None, Any]
        try:
            outcome = None, work()
        except Exception as error:
            cause, is_ours = error, isinstance(error, Error)
            message = str(error) if is_ours else quote(error)
            message = message if self.is_first else f"on rank {self._mesh.get_rank()}, {message}"
            outcome = type(error).__name__ if is_ours else "Error", message.encode(errors="replace")[: _ROW - 64]
        outcomes = self._exchange(outcome)
        for kind, message in outcomes:
            if kind is not None:
                raise BY_NAME.get(kind, Error)(message.decode(errors="replace")) from cause
        return [result for _, result in outcomes]

    def first(self, work: Callable[[], Any]) -> Any:
        """`each`, for work that only the first rank does, and whose result is not None."""
        results = self.each(work if self.is_first else lambda: None)
        return next(result for result in results if result is not None)

    def broadcast(self, data: Array) -> None:
        """Fills a uint8 array with the first rank's."""
        host, place = self._torch.from_numpy(data), list(self._mesh.get_coordinate())
        tensor = host.to(self._mesh.device_type)
        for dim in range(self._mesh.ndim if len(data) else 0):
            source = int(self._mesh.mesh[(*place[:dim], 0, *place[dim + 1 :])])
            self._torch.distributed.broadcast(tensor, source, self._mesh.get_group(dim))
        if not (self.is_first or tensor is host):
            host.copy_(tensor)

    def _exchange(self, outcome: Any) -> list[Any]:
        data = header.dumps(outcome)
        row = bytearray(len(data).to_bytes(_LENGTH) + data).ljust(_ROW)
        rows = self._torch.from_numpy(np.frombuffer(row, np.uint8))[None].to(self._mesh.device_type)
        for dim in range(self._mesh.ndim):
            parts = [self._torch.empty_like(rows) for _ in range(self._mesh.size(dim))]
            self._torch.distributed.all_gather(parts, rows, self._mesh.get_group(dim))
            rows = self._torch.cat(parts)
        packed = (each[_LENGTH : _LENGTH + int.from_bytes(each[:_LENGTH])] for each in map(bytes, rows.cpu().numpy()))
        return [header.loads(each, "a rank's outcome") for each in packed]
