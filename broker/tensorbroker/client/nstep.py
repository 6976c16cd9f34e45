"""N-step transitions from the steps of one environment or of a vector of them. There is no I/O here.

The last n steps of every environment lie in rings that share one clock. The steps of an environment that are still
unfinished are always its newest, so one count per environment says which they are. A step is finished when n rewards
have been summed onto it or its episode ends, and whichever step finishes it supplies `next_obs`.
"""

import enum
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorbroker._errors import Invalid
from tensorbroker.client.step_fields import Leaves, batched, conformed, name, require_same_branches, take_apart
from tensorbroker.wire import Array
from tensorbroker.wire.tree import Path, as_batch, as_branch, map_leaves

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
        self._rings: Leaves = {}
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

        `obs`, `action`, `next_obs` and each extra may be an array, a string, or a tree of them; a list is an array. The
        first call fixes their shapes and dtypes. Everything is copied, and a call that raises changes nothing.
        `reward` is a number or a vector of them. It and the flags may also have a last axis of length 1.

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
        first, last = _name_fields(obs, action, next_obs, extras, next_extras, self._num_envs is not None)
        (first, starts), (last, ends) = take_apart(first, self._num_envs), take_apart(last, self._num_envs)
        terminated = self._flags("terminated", terminated)
        done, reward = terminated | self._flags("truncated", truncated), self._rewards(reward)
        if self._layout:
            starts, ends = self._conformed(first | last, starts, ends)
        if final_obs is not None:
            ends = self._with_final_obs(ends, last["next_obs"], final_obs, done)
        if not self._layout:
            self._allocate(first | last, starts, ends, reward)

        n, slot = self._n, self._clock % self._n
        self._clock += 1
        for path, leaf in starts.items():
            self._rings[path][slot] = leaf
        self._returns[slot] = 0
        self._returns += np.multiply.outer(self._powers[(slot - np.arange(n)) % n], reward)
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
        batch: dict[str, Any] = map_leaves(lambda path, _: rows[path], first | last)
        batch["reward"] = self._returns[slots, envs].astype(np.float32)
        batch["discount"] = self._powers[ages + 1].astype(np.float32)
        batch["discount"][terminated[envs]] = 0
        return batch

    def _flags(self, argument: str, value: Any) -> Array:
        flags = self._real_numbers(argument, value)
        if flags.ndim != 1:
            raise self._misshapen(argument, "one flag", flags)
        return flags.astype(bool, copy=False)

    def _rewards(self, value: Any) -> Array:
        rewards = self._real_numbers("reward", value)
        if self._layout and rewards.shape != self._returns.shape[1:]:
            before = self._returns.shape[2:]
            raise self._misshapen(
                "reward", f"of shape {before}, as it was at the first step," if before else "one number", rewards
            )
        return rewards

    def _real_numbers(self, argument: str, value: Any) -> Array:
        array = batched((argument,), value, self._num_envs)
        if array.ndim == 1 and array.dtype.kind in "biuf":
            return array
        if array.dtype.kind in "cO":
            raise self._misshapen(argument, "real numbers", array)
        array = array if array.dtype.kind in "biuf" else array.astype(np.float32)
        return array[:, 0] if array.shape[1:] == (1,) else array

    def _misshapen(self, argument: str, wanted: str, array: Array) -> Invalid:
        shape = array.shape if self._num_envs else array.shape[1:]
        found = "text" if array.dtype.hasobject else f"{array.dtype} of shape {shape}"
        return Invalid(f"{argument} must be {wanted} per environment, with num_envs={self._num_envs}; it is {found}")

    def _with_final_obs(self, ends: Leaves, next_obs: Any, final_obs: Any, done: Array) -> Leaves:
        if self._mode != "same_step":
            raise Invalid(f"final_obs is for autoreset='same_step', and this is {self._mode!r}")
        if self._num_envs is None:
            final_obs = [final_obs]
        elif not hasattr(final_obs, "__len__") or isinstance(final_obs, Mapping) or len(final_obs) != self._num_envs:
            raise Invalid(f"final_obs must be an array with an entry for each of num_envs={self._num_envs}")
        patched = {path: leaf.copy() for path, leaf in ends.items() if path[0] == "next_obs"}
        for env in done.nonzero()[0].tolist():
            tree, final = (None, {}) if final_obs[env] is None else take_apart({"next_obs": final_obs[env]}, None)
            if tree is not None and not final.keys() >= patched.keys():
                places = f"in final_obs for environment {env}", "as it was passed"
                require_same_branches(tree, {"next_obs": next_obs}, places)
            for path, leaf in patched.items():
                if path not in final or final[path].shape[1:] != leaf.shape[1:]:
                    raise Invalid(f"final_obs has no {name(path)} of shape {leaf.shape[1:]} for environment {env}")
                leaf[env : env + 1] = conformed(path, final[path], leaf.shape[1:], leaf.dtype, "outside final_obs")
        return ends | patched

    def _allocate(self, fields: dict[str, Any], starts: Leaves, ends: Leaves, reward: Array) -> None:
        self._rings = {path: np.empty((self._n, *leaf.shape), leaf.dtype) for path, leaf in starts.items()}
        self._returns = np.zeros((self._n, *reward.shape))
        self._layout = _forms(starts | ends)
        self._skeleton = map_leaves(lambda *_: np.empty(0), fields)

    def _conformed(self, fields: dict[str, Any], starts: Leaves, ends: Leaves) -> tuple[Leaves, Leaves]:
        """Holds a step to the fields, shapes and dtypes of the first."""
        layout, forms = self._layout, _forms(starts | ends)
        if forms == layout and starts.keys() == self._rings.keys():
            return starts, ends
        if odd := forms.keys() ^ layout.keys():
            require_same_branches(fields, self._skeleton, ("now", "at the first step"))
            path = next(path for path in (*starts, *ends, *layout) if path in odd)
            now, before = ("absent", "present") if path in layout else ("present", "absent")
            raise Invalid(f"{name(path)} is {now}, but at the first step it was {before}")
        if starts.keys() != self._rings.keys():
            path = next(iter(starts.keys() ^ self._rings.keys()))
            raise Invalid(f"{name(path)} has moved between extras and next_extras since the first step")
        starts, ends = (
            {path: conformed(path, leaf, *layout[path], "at the first step") for path, leaf in each.items()}
            for each in (starts, ends)
        )
        return starts, ends


def _forms(leaves: Leaves) -> dict[Path, tuple[tuple[int, ...], np.dtype[Any]]]:
    return {path: (leaf.shape[1:], leaf.dtype) for path, leaf in leaves.items()}


def _name_fields(
    obs: Any,
    action: Any,
    next_obs: Any,
    extras: Mapping[str, Any] | None,
    next_extras: Mapping[str, Any] | None,
    is_batch: bool,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields that a transition takes from its first step, and those that it takes from its last."""
    first, last = {"obs": obs, "action": action}, {"next_obs": next_obs}
    for argument, more, fields in (("extras", extras, first), ("next_extras", next_extras, last)):
        if more is None:
            continue
        if not isinstance(named := as_branch(more), Mapping):
            raise Invalid(f"{argument} must be a dict of named fields, not {type(more).__name__}")
        for key, tree in (as_batch(named) if is_batch else named).items():
            if key in _FIELDS or key in first:
                raise Invalid(f"{argument} has {key!r}, which is already a field of the transition; rename it")
            fields[key] = tree
    return first, last


def _is_count(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and int(value) >= 1
