"""A replay buffer for TorchRL's collectors, losses and trainers, whose steps are in a table of the broker.

It is no subclass of TorchRL's, whose dozens of inherited methods would act in silence on an empty local storage.
"""

import functools
import os
import tempfile
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

import tensorbroker as tb

try:
    import tensordict
    import torch
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(f"{_error}; pip install 'tensorbroker[torchrl]'", name=_error.name) from None

from tensorbroker.torchrl import columns as _columns, trajectories as _trajectories

__all__ = ["ReplayBuffer"]

_EPS = 1e-8  # TorchRL adds as much to every priority, since an item with none would never be drawn again.
_FILE = "steps.table"
_MASK = ("collector", "mask")
_NOT_STORED = {_trajectories.INDEX, _trajectories.STEP_IDS, ("priority_weight",), _MASK}  # A sample has its own.

_LACKED = {
    **dict.fromkeys(
        ["transform", "append_transform", "insert_transform"],
        "it runs no transforms; apply them to what you extend it with, or to its samples",
    ),
    **dict.fromkeys(
        ["sampler", "set_sampler"],
        "it samples with replacement, as the table's alpha and length say; for on-policy epochs keep TorchRL's buffer",
    ),
    **dict.fromkeys(["writer", "set_writer", "set_storage"], "the broker keeps its steps, and evicts the oldest"),
}


class ReplayBuffer:
    """Stands in for a `TensorDictReplayBuffer`. It can be pickled, and all copies write to the one table.

    The table's settings choose the sampler: `alpha` makes it prioritized, and with `length` a batch is of `batch_size`
    windows. `prefetch` is for iteration, and `timeout` bounds each wait for data or for room.
    """

    shared = True  # The collectors of several processes ask this.

    def __init__(
        self,
        replay: tb.Replay,
        *,
        batch_size: int | None = None,
        beta: float = 0.4,
        priority_key: str | tuple[str, ...] = "td_error",
        prefetch: int = 0,
        device: Any = None,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(replay, tb.Replay):
            raise tb.Invalid(f"the buffer needs a table, as from client.replay(...), not {type(replay).__name__}")
        self.batch_size, self.beta, self.priority_key = batch_size, beta, priority_key
        self._replay, self._prefetch, self._device, self._timeout = replay, prefetch or 0, device, timeout
        self._trajectories = _trajectories.Trajectories(replay, timeout)
        self._uncounted = 0  # So many steps were written before the table was emptied, or loaded.
        self.storage = self._storage = types.SimpleNamespace(device=device)  # Trainers and collectors look for these.

    def extend(self, data: Any, *, update_priority: bool | None = None) -> None:
        """Adds every step of a TensorDict whose last dimension is time, or of a list of them.

        Any process that samples or counts afterwards sees them, unless the rate limiter holds them.
        """
        if not isinstance(data, Sequence) or isinstance(data, str | bytes):
            parts = [_columns.as_tensordict(data)]
        elif (parts := [_columns.as_tensordict(part) for part in data]) and not any(part.ndim for part in parts):
            parts = [tensordict.lazy_stack(parts)]
        if not all(part.ndim for part in parts):
            raise tb.Invalid("extend takes a TensorDict with a batch size; set its batch_size, or for one step use add")
        envs = 0
        for part in parts:
            if "time" in (names := part.names)[:-1]:
                part = part.permute(*sorted(range(part.ndim), key=lambda axis: names[axis] == "time"))
            self._write(part, envs, update_priority is not False)
            envs += part.batch_size[:-1].numel()
        # A worker tells its collector as soon as this returns. Unlike flush(), len() never waits for the rate limiter.
        len(self._replay)

    def add(self, data: Any) -> None:
        """Adds one step: of one environment, or with a batch size of each of several."""
        self.extend(_columns.as_tensordict(data).unsqueeze(-1))

    def sample(self, batch_size: int | None = None, return_info: bool = False) -> Any:
        """A TensorDict of so many steps, or windows. It waits until the table can serve one."""
        size = self._size(batch_size)
        data, info = self._batch(self._replay.sample(size, beta=self.beta, device=self._device, timeout=self._timeout))
        return (data, info) if return_info else data

    def __iter__(self) -> Iterator[Any]:
        """Samples until the namespace's `finish()`."""
        options = {"prefetch": self._prefetch, "device": self._device, "timeout": self._timeout}
        with self._replay.batches(self._size(None), beta=lambda: self.beta, **options) as batches:
            for sample in batches:
                yield self._batch(sample)[0]

    def update_priority(self, index: Any, priority: Any) -> None:
        """Sets the priorities of a sample's "index". Of several for one step, or one window, the highest counts."""
        if not self._settings["alpha"]:
            return
        if index is None:
            raise tb.Invalid("extend and add return no indices; put the priorities in the steps, under priority_key")
        ids, priorities = torch.as_tensor(index).cpu(), torch.as_tensor(priority).detach().cpu().double()
        while priorities.shape[-1:] == (1,):
            priorities = priorities[..., 0]
        if ids.shape[: priorities.ndim] != priorities.shape[: ids.ndim]:
            raise tb.Invalid(f"the index has shape {tuple(ids.shape)}, but the priorities {tuple(priorities.shape)}")
        if not ids.numel():
            return
        if priorities.ndim > ids.ndim:
            priorities = priorities.reshape(*ids.shape, -1).amax(-1)
        priorities = priorities.reshape(priorities.shape + (1,) * (ids.ndim - priorities.ndim)).expand(ids.shape)
        is_real = ids.numpy() != -1
        unique, places = np.unique(ids.numpy()[is_real], return_inverse=True)
        highest = np.zeros(len(unique))
        np.maximum.at(highest, places, _checked(priorities.numpy()[is_real]))
        self._replay.update_priorities(unique, highest, timeout=self._timeout)

    def update_tensordict_priority(self, data: Any) -> None:
        """Takes the priorities that a loss has left in a sample, which may have been reshaped or cut since."""
        if not self._settings["alpha"]:
            return
        if (index := data.get("index", None)) is None:
            raise tb.Invalid('this TensorDict has no "index"; only the priorities of a sample can be updated')
        if (priority := data.get(self.priority_key, None)) is None:
            warnings.warn(f"the sample has no {self.priority_key!r}, so no priority changes", stacklevel=2)
        else:
            self.update_priority(index, priority)

    def __len__(self) -> int:
        _ = self._settings
        return len(self._replay)

    @property
    def write_count(self) -> int:
        """The steps that all writers have added to the table, evicted ones too."""
        return self._uncounted + self._replay.inserted

    def empty(self, empty_write_count: bool = True) -> None:
        """Deletes the table, for every process. A handle that has a capacity makes it again."""
        self._uncounted = 0 if empty_write_count else self.write_count
        self._replay.delete(timeout=self._timeout)
        vars(self).pop("_settings", None)

    def dumps(self, path: str | os.PathLike[str]) -> None:
        """Saves the table in this folder, a page at a time."""
        (folder := Path(path)).mkdir(parents=True, exist_ok=True)
        self._replay.save(folder / _FILE, timeout=self._timeout)
        (folder / "write_count").write_text(f"{self.write_count}\n")

    def loads(self, path: str | os.PathLike[str]) -> None:
        """Fills an empty table from such a folder. One that has steps keeps them, since others may be using it."""
        self._load(Path(path) / _FILE, int((Path(path) / "write_count").read_text()))

    dump = save = dumps
    load = loads

    def state_dict(self) -> dict[str, Any]:
        """The whole table, as the bytes of its file. `dumps` needs far less memory."""
        with tempfile.TemporaryDirectory() as folder:
            self._replay.save(path := Path(folder, _FILE), timeout=self._timeout)
            return {"table": torch.from_numpy(np.fromfile(path, np.uint8)), "write_count": self.write_count}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Like `loads`."""
        if not {"table", "write_count"} <= state_dict.keys():
            raise tb.Invalid("this is not the state of a tensorbroker buffer; load it where it came from, and extend")
        with tempfile.TemporaryDirectory() as folder:
            state_dict["table"].cpu().numpy().tofile(path := Path(folder, _FILE))
            self._load(path, int(state_dict["write_count"]))

    def __repr__(self) -> str:
        return f"tensorbroker.torchrl.ReplayBuffer({self._replay!r}, batch_size={self.batch_size})"

    def __getitem__(self, index: object) -> NoReturn:
        raise TypeError("a tensorbroker buffer has no positions; read the table with scan(), and write with update()")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"a tensorbroker buffer has no {name!r}" + (f": {_LACKED[name]}" if name in _LACKED else "")
        )

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        self._replay.scan(1, timeout=self._timeout)  # This waits for the table's creator, and can time out.
        return self._replay.settings

    def _size(self, batch_size: int | None) -> int:
        if (size := self.batch_size if batch_size is None else batch_size) is None:
            raise tb.Invalid("there is no batch_size; pass one to ReplayBuffer, or to sample")
        return size

    def _write(self, data: Any, first_env: int, takes_priorities: bool) -> None:
        if not data.batch_size.numel():
            return
        columns = _columns.columns_of(data, self._settings.get("ragged") or ())
        envs = first_env + np.arange(data.batch_size.numel()) // data.batch_size[-1]
        if (real := _real_rows(columns, len(envs))) is not None:
            columns, envs = _columns.rows_of(columns, real), envs[real]
        if not len(envs):
            return
        key, priorities = (self.priority_key,) if isinstance(self.priority_key, str) else self.priority_key, None
        if takes_priorities and self._settings["alpha"] and key in columns:
            priorities = _checked(columns[key].reshape(len(envs), -1).double().amax(1).numpy())
        fields = [name for name in columns if name not in _NOT_STORED and not (name == key and key[-1] == "td_error")]
        try:
            self._insert(columns, fields, envs, priorities)
        except tb.Invalid:
            # A sample may have gained keys from its loss, or a policy may have taken over from random actions.
            known = next((_columns.keys_of(part.data) for part in self._replay.scan(1, timeout=self._timeout)), None)
            if not known or not known < set(fields):
                raise
            self._insert(columns, list(known), envs, priorities)
            dropped = ", ".join(_columns.name_of(name) for name in fields if name not in known)
            warnings.warn(f"the table's first steps fixed its fields, so it does not store {dropped}", stacklevel=3)

    def _insert(self, columns: _columns.Columns, fields: list[_columns.Key], envs: Any, priorities: Any) -> None:
        if length := self._settings.get("length"):
            self._trajectories.write(columns, fields, envs, priorities, length)
        else:
            tree = _columns.tree_of({name: columns[name] for name in fields})
            self._replay.insert(tree, priorities, timeout=self._timeout)

    def _batch(self, sample: tb.Sample) -> tuple[Any, dict[str, Any]]:
        info = {"index": torch.as_tensor(sample.ids)}
        if self._settings["alpha"]:
            info["priority_weight"] = torch.as_tensor(sample.weights)
        if sample.step_ids is not None:
            # Every step has its window's id, so that the batch may be flattened, or lose its first steps to a burn-in.
            step_ids = torch.as_tensor(sample.step_ids)
            info = {name: value[:, None].repeat(1, step_ids.shape[1]) for name, value in info.items()}
            info["index"][step_ids == -1], info["step_ids"] = -1, step_ids
        shape, ragged = tuple(info["index"].shape), self._settings.get("ragged") or ()
        data = _columns.tensordict_of(sample.data, shape, self._device or "cpu", ragged)
        for name, value in info.items():
            data.set(name, value)
        if self._settings.get("pad"):
            data.set(_MASK, torch.as_tensor(sample.mask))
        return data, info

    def _load(self, path: Path, write_count: int) -> None:
        if self._replay.inserted:
            warnings.warn(
                f"table {self._replay.name!r} keeps the steps that it has, and the saved ones are not loaded; "
                "to replace them, call empty() first",
                stacklevel=3,
            )
        else:
            self._replay.load(path, timeout=self._timeout)
            vars(self).pop("_settings", None)
        self._uncounted = max(write_count - self._replay.inserted, 0)


def _real_rows(columns: _columns.Columns, count: int) -> Any:
    """The rows that are not the padding of split trajectories, or of a preempted worker. None stands for all."""
    is_real = np.ones(count, bool)
    if _MASK in columns:
        is_real &= columns[_MASK].reshape(count, -1).any(1).bool().numpy()
    if _trajectories.TRAJ_IDS in columns:
        is_real &= (columns[_trajectories.TRAJ_IDS].reshape(count, -1) != -1).any(1).numpy()
    return None if is_real.all() else np.flatnonzero(is_real)


def _checked(priorities: Any) -> Any:
    """The priorities, with epsilon. The table would check them too, but only after a maximum had hidden some."""
    if not (is_sound := np.isfinite(priorities) & (priorities >= 0)).all():
        raise tb.Invalid(f"priorities must be finite and not negative, but one is {priorities[~is_sound][0]}")
    return priorities + _EPS
