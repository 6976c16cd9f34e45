"""N-step transitions from the steps of one environment or of a vector of them. There is no I/O here.

The last n steps of every environment lie in rings that share one clock. The steps of an environment that are still
unfinished are always its newest, so one count per environment says which they are. A step is finished when n rewards
have been summed onto it or its episode ends, and whichever step finishes it supplies `next_obs`.
"""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid, a_type
from tensorbroker.wire import Array, mismatch
from tensorbroker.wire.tree import Path, as_branch, flatten, map_leaves, walk

_Leaves = dict[Path, Array]
_MODES = {"nextstep": "next_step", "samestep": "same_step", "disabled": "disabled"}
_FIELDS = ("obs", "action", "reward", "next_obs", "discount")


class NStep:
    """Turns environment steps into n-step transitions, ready for `Replay.insert`.

        nstep = tb.NStep(n=3, gamma=0.99, num_envs=envs.num_envs)
        while True:
            next_obs, reward, terminated, truncated, _ = envs.step(action)
            replay.insert(nstep.add(obs, action, reward, next_obs, terminated, truncated))
            obs = next_obs

    The target of a transition is `reward + discount * value(next_obs)`. One object holds the last n steps of one
    stream, and is for one thread.

    Args:
        n: The most rewards that one transition sums.
        gamma: The discount per step.
        num_envs: The length of every argument's first axis. None is a single environment, with no such axis.
        autoreset: "next_step", "same_step", "disabled", or a Gymnasium `AutoresetMode`. With "next_step", the step
            after an episode's end only resets, and is dropped. The default follows Gymnasium: "next_step" for a vector
            of environments, and "disabled" for a single one, which its caller resets.
    """

    def __init__(
        self, n: int = 3, *, gamma: float = 0.99, num_envs: int | None = None, autoreset: str | enum.Enum | None = None
    ) -> None:
        if not _is_count(n):
            raise Invalid(f"n must be a positive integer, not {n!r}")
        if not isinstance(gamma, int | float | np.floating) or not 0 <= gamma <= 1:
            raise Invalid(f"gamma must be between 0 and 1, not {gamma!r}")
        if num_envs is not None and not _is_count(num_envs):
            raise Invalid(f"num_envs must be a positive integer, or None for a single environment, not {num_envs!r}")
        if autoreset is None:
            autoreset = "disabled" if num_envs is None else "next_step"
        mode = _MODES.get(str(getattr(autoreset, "value", autoreset)).replace("_", "").lower())
        if mode is None:
            raise Invalid(f"autoreset must be 'next_step', 'same_step' or 'disabled', not {autoreset!r}")

        self._n = int(n)
        self._num_envs = num_envs
        self._mode = mode
        self._powers = float(gamma) ** np.arange(n + 1)
        self._ages = np.arange(n)[::-1]  # The oldest step comes first.
        self._clock = 0
        self._returns = np.zeros((n, num_envs or 1))
        self._unfinished = np.zeros(num_envs or 1, np.intp)
        self._playing = np.ones(num_envs or 1, bool)  # It is False where the coming step only resets.
        self._rings: _Leaves = {}
        self._layout: dict[Path, tuple[tuple[int, ...], np.dtype[Any]]] = {}
        self._skeleton: Any = None  # This is the tree of the first step's fields, with empty leaves.

    def add(
        self,
        obs: Any,
        action: Any,
        reward: Any,
        next_obs: Any,
        terminated: Any,
        truncated: Any,
        extras: Mapping[str, Any] | None = None,
        next_extras: Mapping[str, Any] | None = None,
        *,
        final_obs: Any = None,
    ) -> dict[str, Any]:
        """Takes one step, and returns the transitions that it completes: perhaps none, as arrays of length 0.

        `obs`, `action`, `next_obs` and each extra may be an array, or dicts and tuples of them; a list is an array. The
        first call fixes their shapes and dtypes. Everything is copied, and a call that raises changes nothing.

        Args:
            extras: More fields for the transition that starts at this step, such as the value of `obs`.
            next_extras: More fields for the transitions that end at this step, such as the value of `next_obs`.
            final_obs: With "same_step", `info.get("final_obs")`. That mode returns a new episode's first observation
                where one ends, so either pass this, or put the final observations into `next_obs` yourself.

        Returns:
            A dict of NumPy arrays with one row per transition, by environment and then oldest first: `obs`, `action`,
            `reward` (the discounted sum, float32), `next_obs`, `discount` (float32; gamma to the number of steps
            summed, or 0 after termination) and the extras, under their own names.
        """
        first, last = _name_fields(obs, action, next_obs, extras, next_extras)
        starts, ends = self._leaves(first), self._leaves(last)
        reward = self._column("reward", reward)
        terminated = self._column("terminated", terminated).astype(bool, copy=False)
        done = terminated | self._column("truncated", truncated).astype(bool, copy=False)
        if final_obs is not None:
            ends = self._with_final_obs(ends, next_obs, final_obs, done)
        self._fix_layout(first | last, starts, ends)

        n, slot = self._n, self._clock % self._n
        self._clock += 1
        for path, leaf in starts.items():
            self._rings[path][slot] = leaf
        self._returns[slot] = 0
        self._returns += self._powers[(slot - np.arange(n)) % n, None] * reward
        self._unfinished += self._playing

        finished = (self._ages < self._unfinished[:, None]) & (done[:, None] | (self._ages == n - 1))
        envs, columns = finished.nonzero()
        ages = self._ages[columns]
        slots = (slot - ages) % n
        self._unfinished = np.minimum(self._unfinished, n - 1)
        self._unfinished[done] = 0
        if self._mode == "next_step":
            self._playing = ~done

        rows = {path: ring[slots, envs] for path, ring in self._rings.items()}
        rows |= {path: leaf[envs] for path, leaf in ends.items()}
        batch: dict[str, Any] = map_leaves(lambda path, _: rows[path], first | last, _branch_of)
        batch["reward"] = self._returns[slots, envs].astype(np.float32)
        batch["discount"] = self._powers[ages + 1].astype(np.float32)
        batch["discount"][terminated[envs]] = 0
        return batch

    def _leaves(self, fields: dict[str, Any]) -> _Leaves:
        """Every leaf, as an array whose first axis is the environments."""
        return {path: self._batched(path, leaf) for path, leaf, _ in walk(fields, _branch_of)}

    def _batched(self, path: Path, value: Any) -> Array:
        leaf = _as_array(path, value)
        if self._num_envs is None:
            return leaf[None]
        if leaf.shape[:1] != (self._num_envs,):
            raise Invalid(f"{_name(path)} has shape {leaf.shape}, but its first axis must be num_envs={self._num_envs}")
        return leaf

    def _column(self, name: str, value: Any) -> Array:
        column = self._batched((name,), value)
        if column.ndim != 1 or column.dtype.kind == "c":
            shape = column.shape if self._num_envs else column.shape[1:]
            raise Invalid(
                f"{name} must be one real number per environment, with num_envs={self._num_envs}; "
                f"it is {column.dtype} of shape {shape}"
            )
        return column

    def _with_final_obs(self, ends: _Leaves, next_obs: Any, final_obs: Any, done: Array) -> _Leaves:
        if self._mode != "same_step":
            raise Invalid(f"final_obs is for autoreset='same_step', and this is {self._mode!r}")
        if self._num_envs is None:
            final_obs = [final_obs]
        elif not isinstance(final_obs, np.ndarray | list | tuple) or len(final_obs) != self._num_envs:
            raise Invalid(f"final_obs must be an array with an entry for each of num_envs={self._num_envs}")
        patched = {path: leaf.copy() for path, leaf in ends.items() if path[0] == "next_obs"}
        for env in done.nonzero()[0]:
            final = flatten({"next_obs": final_obs[env]}, _branch_of)
            if final_obs[env] is not None and not final.keys() >= patched.keys():
                places = f"in final_obs for environment {env}", "as it was passed"
                _require_same_branches({"next_obs": final_obs[env]}, {"next_obs": next_obs}, places)
            for path, leaf in patched.items():
                if final.get(path) is None or np.shape(final[path]) != leaf.shape[1:]:
                    raise Invalid(f"final_obs has no {_name(path)} of shape {leaf.shape[1:]} for environment {env}")
                leaf[env] = _as_array(path, final[path])
        return ends | patched

    def _fix_layout(self, fields: dict[str, Any], starts: _Leaves, ends: _Leaves) -> None:
        """Allocates the rings at the first step, and holds later steps to the same fields, shapes and dtypes."""
        layout = {path: (leaf.shape[1:], leaf.dtype) for path, leaf in (starts | ends).items()}
        if not self._layout:
            self._rings = {path: np.empty((self._n, *leaf.shape), leaf.dtype) for path, leaf in starts.items()}
            self._layout, self._skeleton = layout, map_leaves(lambda *_: np.empty(0), fields, _branch_of)
        if layout != self._layout:
            _require_same_branches(fields, self._skeleton, ("now", "at the first step"))
            path = next(path for path in layout | self._layout if layout.get(path) != self._layout.get(path))
            now, before = (
                f"{each[path][1]} of shape {each[path][0]}" if path in each else "absent"
                for each in (layout, self._layout)
            )
            raise Invalid(f"{_name(path)} is {now}, but at the first step it was {before}")
        if starts.keys() != self._rings.keys():
            path = next(iter(starts.keys() ^ self._rings.keys()))
            raise Invalid(f"{_name(path)} has moved between extras and next_extras since the first step")


def _name_fields(
    obs: Any, action: Any, next_obs: Any, extras: Mapping[str, Any] | None, next_extras: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that a transition takes from its first step, and those that it takes from its last."""
    first, last = {"obs": obs, "action": action}, {"next_obs": next_obs}
    for argument, more, fields in (("extras", extras, first), ("next_extras", next_extras, last)):
        if more is None:
            continue
        if not isinstance(more, Mapping):
            raise Invalid(f"{argument} must be a dict of named fields, not {type(more).__name__}")
        for name, tree in more.items():
            if name in _FIELDS or name in first:
                raise Invalid(f"{argument} has {name!r}, which is already a field of the transition; rename it")
            fields[name] = tree
    return first, last


def _require_same_branches(given: Any, known: Any, places: tuple[str, str]) -> None:
    """Raises if the paths differ in a way that naming one of them would not explain."""
    if causes := mismatch.compare(given, known, places, _branch_of, _name).causes:
        raise Invalid("; ".join(causes[:10]))


def _branch_of(node: Any) -> Any:
    """Here a list is a leaf, since it stands for an array."""
    return None if isinstance(node, list) else as_branch(node)


def _as_array(path: Path, value: Any) -> Array:
    try:  # A tensor is told by its `detach`, so that torch need not be imported.
        array: Array = value.numpy(force=True) if hasattr(value, "detach") else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise Invalid(f"{_name(path)} can't be made a NumPy array: {error}") from None
    if array.dtype.kind not in "biufc":
        raise Invalid(f"{_name(path)} must hold numbers, but is {a_type(value)} of dtype {array.dtype}")
    return array


def _name(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:]) if path else "the step"


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 1
