"""A replay buffer for Stable-Baselines3 that keeps its transitions in a broker's table. Only `ReplayBuffer` is public.

    SAC("MlpPolicy", env, replay_buffer_class=tensorbroker.sb3.ReplayBuffer, replay_buffer_kwargs={"name": "pendulum"})

SB3 pickles the class and its arguments into a saved model, and the buffer itself into a saved buffer. So the class
stays in this module, and a buffer's attributes are names and numbers, never a handle, which would hold the key.
"""

import copy
import inspect
import numbers
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

import tensorbroker as tb
from tensorbroker.sb3.table import Contents, Table
from tensorbroker.sb3.transitions import Rows, Transitions

__all__ = ["ReplayBuffer"]

_FORMAT = 1  # This is the version of a pickled buffer's state.
_ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts"
_OF_THE_MODEL = "name", "address", "namespace", "capacity", "buffer_size", "n_envs", "gamma"


class ReplayBuffer(buffers.ReplayBuffer):  # type: ignore[misc]
    """Stands in for SB3's `ReplayBuffer`, `DictReplayBuffer` and `NStepReplayBuffer`. It connects at its first use.

    name: the table, by default "experience". Buffers with the same name share their transitions.
    address, namespace: as for `tb.connect`. The key is that of $TENSORBROKER_KEY.
    n_steps, gamma: for n-step returns. SB3 does not pass on the model's own.
    optimize_memory_usage: changes nothing, since each frame of an image is stored once anyway.
    """

    name: str | None
    address: str | Sequence[str] | None
    namespace: str | None
    capacity: int
    buffer_size: int
    n_envs: int
    handle_timeout_termination: bool
    n_steps: int
    gamma: float
    _adds: int
    _transitions: Transitions
    _table: Table

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        name: str | None = None,
        address: str | Sequence[str] | None = None,
        namespace: str | None = None,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        addresses = address if isinstance(address, list | tuple) else [address]
        for what, given in ("name", name), ("namespace", namespace), *(("address", each) for each in addresses):
            if given is not None and not (isinstance(given, str) and given):
                raise tb.Invalid(f"{what} must be a string, which SB3 can save with the model, not {given!r}")
        if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
            raise tb.Invalid(f"gamma must be a number from 0 to 1, not {gamma!r}")
        # The capacity does not depend on `n_envs`, so that actors with any number of environments agree on it.
        self.capacity, self.n_steps = _whole("buffer_size", buffer_size), _whole("n_steps", n_steps)
        self.name, self.address, self.namespace, self.gamma = name, address, namespace, float(gamma)
        self.optimize_memory_usage, self.handle_timeout_termination = optimize_memory_usage, handle_timeout_termination
        self._adds = 0
        # The direct parent would allocate the arrays.
        rows = max(self.capacity // n_envs, 1)
        buffers.BaseBuffer.__init__(self, rows, observation_space, action_space, device, n_envs)
        self._start()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        """Copies one step of each environment, and sends it in the background."""
        timed_out = [info.get("TimeLimit.truncated", False) for info in infos if self.handle_timeout_termination]
        if (rows := self._transitions.add(obs, next_obs, action, reward, done, timed_out)) is not None:
            self._table.write(rows)
        self._adds += 1

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> ReplayBufferSamples:
        """Draws uniformly from all the transitions of the table. If it has none, this waits for an actor's."""
        rows = self._draw(_whole("batch_size", batch_size))
        obs, next_obs = (self._transitions.observations(rows, side) for side in ("obs", "next_obs"))
        rewards, discounts = self._normalize_reward(rows["reward"].reshape(len(rows["done"]), -1), env), None
        if self.n_steps > 1:
            steps, delays = rows["steps"][:, None], np.arange(self.n_steps, dtype=np.float32)
            rewards = (rewards * self.gamma**delays * (delays < steps)).sum(axis=1, keepdims=True)
            discounts = self._tensors(self.gamma ** steps.astype(np.float32))
        kind: Any = DictReplayBufferSamples if isinstance(obs, dict) else ReplayBufferSamples
        samples: ReplayBufferSamples = kind(
            observations=self._tensors(self._normalize_obs(obs, env)),
            actions=self._tensors(rows["action"]),
            next_observations=self._tensors(self._normalize_obs(next_obs, env)),
            dones=self._tensors(rows["done"][:, None]),
            rewards=self._tensors(rewards),
            discounts=discounts,
        )
        return samples

    def size(self) -> int:
        """The table's transitions, whoever added them, over `n_envs`."""
        return min((len(self._table) + self._transitions.waiting) // self.n_envs, self.buffer_size)

    def reset(self) -> None:
        """Empties the table, for every buffer that shares it."""
        self._table.clear()
        self._transitions, self._adds = self._new_transitions(), 0

    @property
    def pos(self) -> int:
        size = self.size()
        return size if size < self.buffer_size else self._adds % self.buffer_size

    @pos.setter
    def pos(self, _: int) -> None:
        self._refuse_setting("pos")

    @property
    def full(self) -> bool:
        return self.size() == self.buffer_size

    @full.setter
    def full(self, _: bool) -> None:
        self._refuse_setting("full")

    if not TYPE_CHECKING:  # A type checker would otherwise accept any name.

        def __getattr__(self, name):
            if name == "dones" and self.optimize_memory_usage:
                return _Dones()
            if name in _ARRAYS:
                _refuse_array(name)
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def __getstate__(self) -> dict[str, Any]:
        file, newest = self._table.save(self._transitions.cut_short())
        saved = {"file": file, "checksum": zlib.crc32(file), "newest": newest}
        return {"format": _FORMAT, "attributes": self._attributes(), **saved}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_replay_buffer` replaces what the model's table holds. Any other unpickling only fills an empty one."""
        if state["format"] != _FORMAT:
            raise tb.Invalid(f"this buffer was saved in format {state['format']}, by a newer release of tensorbroker")
        if zlib.crc32(state["file"]) != state["checksum"]:
            raise tb.Invalid("this saved buffer is damaged")
        self.__dict__.update(state["attributes"])
        self._start()
        contents = Contents(state["file"], state["newest"])
        if (current := _buffer_being_replaced()) is None:
            self._table.carried = contents
            return
        if not isinstance(current, ReplayBuffer):  # The model has SB3's own, and so no table that is its to replace.
            if size := len(self._table):
                raise tb.Invalid(
                    f"this buffer's table holds {size:,} transitions, and is not the model's; make or load the model "
                    "with replay_buffer_class=tensorbroker.sb3.ReplayBuffer, and a name in replay_buffer_kwargs"
                )
            self._table.replace(contents)
            return
        if (saved := self._transitions.describe()) != (own := current._transitions.describe()):
            raise tb.Invalid(f"the saved buffer has other spaces or n_steps than the model: {saved}, against {own}")
        current._table.replace(contents)
        self.__dict__.update({name: getattr(current, name) for name in _OF_THE_MODEL})
        self._transitions, self._table = self._new_transitions(), current._table

    def __copy__(self) -> Self:
        """Another buffer on the same table. It needs no broker, and copies no transitions."""
        other = object.__new__(type(self))
        other.__dict__.update(self._attributes())
        other._start()
        other._table.carried = self._table.carried
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = other = self.__copy__()
        other.__dict__.update(copy.deepcopy(self._attributes(), memo))
        return other

    def _start(self) -> None:
        self._transitions = self._new_transitions()
        self._table = Table(self.name, self.address, self.namespace, self.capacity, self._transitions)

    def _new_transitions(self) -> Transitions:
        return Transitions(self.observation_space, self.action_space, self.n_envs, self.n_steps)

    def _attributes(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_transitions")}

    def _draw(self, count: int) -> Rows:
        # Until the first n-step transition is complete the table is empty, and waiting would never end.
        if self._table.is_unwritten and (rows := self._transitions.cut_short()) and not len(self._table):
            picks = np.random.randint(len(rows["done"]), size=count)
            return {name: column[picks] for name, column in rows.items()}
        return self._table.draw(count)

    def _tensors(self, arrays: Any) -> Any:
        if isinstance(arrays, dict):
            return {key: self.to_torch(array, copy=False) for key, array in arrays.items()}
        return self.to_torch(arrays, copy=False)

    def _get_samples(self, batch_inds: Any, env: VecNormalize | None = None) -> NoReturn:
        raise NotImplementedError("a table is not sampled by index; call sample(), or scan() on the table's handle")

    def _refuse_setting(self, name: str) -> None:
        if "_table" in vars(self):  # SB3's constructor sets it before that.
            raise AttributeError(f"{name} follows the table, and cannot be set; call reset() to empty it")


class _Dones:
    """With `optimize_memory_usage`, a second `learn()` marks the last step as done, since SB3's own buffer is about to
    overwrite that step's next observation. Each item here has its own, so the mark is not needed."""

    def __setitem__(self, index: Any, value: Any) -> None:
        pass

    def __getitem__(self, index: Any) -> NoReturn:
        _refuse_array("dones")


def _refuse_array(name: str) -> NoReturn:
    raise AttributeError(f"the {name} are in the broker; read them with sample(), or with scan() on the table's handle")


def _whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value < 1 or value % 1:
        raise tb.Invalid(f"{name} must be a whole number, at least 1, not {value!r}")
    return int(float(value))


def _buffer_being_replaced() -> Any:
    """The buffer of the model whose `load_replay_buffer` is unpickling, if there is one.

    That method only assigns what it has unpickled, and calls no hook. Without a look at the stack, the transitions
    would go to the table and the broker of the run that saved them, and not to this model's.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not OffPolicyAlgorithm.load_replay_buffer.__code__:
        frame = frame.f_back
    return frame and frame.f_locals["self"].replay_buffer
