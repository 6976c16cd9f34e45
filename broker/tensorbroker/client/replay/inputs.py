"""Checks what users pass to a table, and turns it into columns."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from tensorbroker._errors import Invalid, log, quote
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.description import Description
from tensorbroker.protocol.revisions import TEXT, too_old
from tensorbroker.protocol.settings import are_plainly_sound, check_priorities
from tensorbroker.wire import FLOAT64, INT64, Array, Schema, numbers
from tensorbroker.wire.inference import infer
from tensorbroker.wire.leaves import as_view
from tensorbroker.wire.records import is_named_tuple
from tensorbroker.wire.tree import as_branch, nodes_of, outline

T = TypeVar("T")
Take = Callable[[Description, Schema], T]

_NOUNS = {"iu": "integers", "fiu": "numbers", "biuf": "flags"}
_STACK_THEM = "stack them into one tree, or add each to a stream()"


def fitted(
    backend: Backend[Any], tree: Any, axes: int, take: Take[T], deadline: float | None
) -> tuple[Description, T | None]:
    """The table, and what `take` makes of a tree. The first tree that `take` finds sound fixes the table's fields.

    It gives None for a tree that has no items, and cannot show what its fields are.
    """
    backend.raise_failure()
    while (table := backend.describe(deadline)).schema is None:
        if axes and _is_blank(tree):
            return table, None
        _fix_fields(backend, table, tree, axes, take, deadline)
    try:
        return table, take(table, table.schema)
    except Invalid as error:
        raise _explained(error, tree, axes) from None


def _fix_fields(
    backend: Backend[Any], table: Description, tree: Any, axes: int, take: Take[Any], deadline: float | None
) -> None:
    connection, names = backend.connection, table.settings.get("ragged") or ()
    try:
        take(table, schema := infer(tree, connection.status.limits, axes=axes, ragged_names=names))
        if schema.ragged and TEXT in connection.lacked:
            raise too_old(connection.lacked[TEXT], TEXT)
        backend.open(deadline, schema=schema.data, tuple_names=schema.tuple_names)
    except Invalid as error:
        if not backend.open(deadline)["like"]:  # Otherwise another writer was first, and the tree may fit its fields.
            raise _explained(error, tree, axes) from None
    else:
        if axes and is_list_of_steps(tree):
            log.warning(
                "replay %s was given a list of %d like records as a batch, and takes the first axis of each of their "
                "arrays for its items; if they are steps, %s",
                *(quote(backend.states[0].name), len(tree), _STACK_THEM),
            )


def is_list_of_steps(tree: Any) -> bool:
    """Whether it is a list of dicts or records that all have the same keys."""
    if not isinstance(tree, list) or not tree:
        return False
    is_record = is_named_tuple(tree[0]) or isinstance(as_branch(tree[0]), Mapping)
    return is_record and all(outline(step) == outline(tree[0]) for step in tree)


def _explained(error: Invalid, tree: Any, axes: int) -> Invalid:
    if axes and is_list_of_steps(tree):
        return Invalid(f"this looks like a list of steps: {_STACK_THEM} ({error})")
    return error


def ids_of(given: Any, backend: Backend[Any], table: Description, *, any_shape: bool = False) -> Array:
    """No item's id fits 32 bits. Ids that were widened again are told from made-up ones by their low bits."""
    ids = _array("ids", given, "iu")
    ids = ids if any_shape else _shaped("ids", ids, None)
    sampled, within = backend.states[0].sampled_ids, table.settings["capacity"] or 1 << 24
    if ids.size and (ids.itemsize < INT64.nbytes or _are_low_bits(int(ids.flat[0]), sampled, within)):
        raise Invalid(
            f"these ids ({ids.dtype}) have lost their high bits, and so name no item; JAX narrows integers to 32 bits, "
            "so keep the int64 ids of a sample out of it"
        )
    return ids.astype(INT64.dtype, copy=False)


def priorities_of(given: Any, shape: tuple[int, ...]) -> Array:
    """A priority for each item, in one row."""
    given = as_view(given)
    if not (type(given) is np.ndarray and given.ndim == 1 and given.shape == shape and given.dtype.kind == "f"):
        given = _shaped("priorities", _array("priorities", given, "fiu"), shape)
    priorities: Array = given.astype(FLOAT64.dtype, copy=False)
    if not are_plainly_sound(priorities.tobytes()):
        check_priorities(priorities)
    return priorities


def flags_of(name: str, given: Any, shape: tuple[int, ...]) -> Array:
    """Likewise a flag. Many libraries keep theirs as 0 and 1, of any dtype."""
    flags = _shaped(name, _array(name, given, "biuf"), shape)
    if flags.dtype.kind != "b" and ((flags != 0) & (flags != 1)).any():
        raise Invalid(f"{name} must hold flags: True and False, or 1 and 0")
    return flags.astype(bool, copy=False)


def _is_blank(tree: Any) -> bool:
    """Whether a batch is empty, and has a list or an array of objects, which may stand for text or for any arrays."""
    ends = [node for node, branch in nodes_of(tree).values() if not branch]
    is_vague = any(isinstance(node, list) or (type(node) is np.ndarray and node.dtype.hasobject) for node in ends)
    return is_vague and all(isinstance(node, list) or getattr(node, "shape", ())[:1] == (0,) for node in ends)


def _are_low_bits(number: int, sampled: Array | None, within: int) -> bool:
    if sampled is None or not 1 << 16 < abs(number) < 1 << 32:
        return False
    return bool((np.abs((sampled - number).astype(np.int32)) <= within).any())


def _array(name: str, given: Any, kinds: str) -> Array:
    """An array, from a list, or from any library and device."""
    if type(given) is not np.ndarray or given.dtype.kind in "OV":
        try:
            given = numbers.plain(given)
        except Invalid as error:
            raise Invalid(f"{name} must be a list, an array or a tensor of {_NOUNS[kinds]}: {error}") from None
    if given.dtype.kind not in kinds and given.size:
        raise Invalid(f"{name} must be {_NOUNS[kinds]}, not {given.dtype}")
    array: Array = given
    return array


def _shaped(name: str, given: Array, shape: tuple[int, ...] | None) -> Array:
    """The array in one row, if it has this shape, or with None any length. It may end in one more axis of 1."""
    wanted = given.shape[:1] or (1,) if shape is None else shape
    if given.shape not in (wanted, (*wanted, 1)):
        raise Invalid(f"{name} has shape {given.shape}, but must have shape {'(n,)' if shape is None else shape}")
    return given if given.ndim == 1 else given.reshape(-1)
