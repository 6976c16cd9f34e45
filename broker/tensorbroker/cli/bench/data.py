"""What the actors send, and what the learner publishes."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import tensorbroker as tb

Tree = dict[str, NDArray[Any]]

_STACK, _STEPS = 4, 3
_STAMP = np.dtype("<u4")


class Vectors:
    """Control transitions of 165 bytes."""

    def __init__(self) -> None:
        self.settings: dict[str, Any] = {}
        self._rng = np.random.default_rng()

    def take(self, count: int) -> Tree:
        shapes = {"obs": (17,), "next_obs": (17,), "action": (6,), "reward": ()}
        batch = {name: self._rng.random((count, *shape), np.float32) for name, shape in shapes.items()}
        return {**batch, "done": np.zeros(count, bool)}


class Stacks:
    """Three-step transitions of four stacked frames, from one of several actors that play a recording in a loop.

    A frame's first bytes are stamped with a serial number, so that no other pass and no other actor repeats it.
    """

    def __init__(self, recording: NDArray[Any], actor: int = 0, actors: int = 1) -> None:
        self.settings: dict[str, Any] = {"frames": dict.fromkeys(("obs", "next_obs"), recording.ndim - 1)}
        self._recording, self._actor, self._actors = recording, actor, actors
        self._position = actor * len(recording) // actors

    def take(self, count: int) -> Tree:
        positions = self._position + np.arange(count + _STEPS + _STACK - 1)
        self._position += count
        frames = self._recording[positions % len(self._recording)]
        serials = (positions * self._actors + self._actor).astype(_STAMP)
        frames.reshape(len(frames), -1).view(np.uint8)[:, : _STAMP.itemsize] = serials[:, None].view(np.uint8)
        stacks = np.arange(count)[:, None] + np.arange(_STACK)
        return {
            "obs": frames[stacks],
            "next_obs": frames[stacks + _STEPS],
            "action": positions[:count] % 6,
            "reward": np.zeros(count, np.float32),
            "discount": np.full(count, 0.99**_STEPS, np.float32),
        }


def transitions(data: str, actor: int, actors: int) -> Vectors | Stacks:
    return Vectors() if data == "small" else Stacks(_recording(data), actor, actors)


def priorities(count: int) -> NDArray[np.float64]:
    return np.random.uniform(0.01, 1, count)


def model(megabytes: float) -> Tree:
    return {"parameters": np.random.default_rng().random(int(megabytes * 1e6 / 4), np.float32)}


@functools.cache
def _recording(data: str) -> NDArray[Any]:
    if data == "frames":
        return _drifting_sprites()
    try:
        recording = np.ascontiguousarray(np.lib.format.open_memmap(data, "r"))
    except (OSError, ValueError) as error:
        raise tb.Invalid(f"--data must be small, frames or a .npy file, but {data} cannot be read: {error}") from None
    if recording.ndim < 2 or not len(recording) or recording[0].nbytes < _STAMP.itemsize:
        raise tb.Invalid(
            f"{data} has shape {recording.shape}, but must hold frames of at least {_STAMP.itemsize} bytes along its "
            "first axis, such as (1000, 84, 84)"
        )
    return recording


def _drifting_sprites() -> NDArray[np.uint8]:
    """84x84 frames, mostly background, as an arcade game's are."""
    rng, recording = np.random.default_rng(0), np.full((800, 84, 84), 87, np.uint8)
    for _ in range(6):
        sprite, start, speed = rng.integers(256, size=(4, 4)), rng.integers(80, size=2), rng.uniform(-2, 2, size=2)
        for step, frame in enumerate(recording):
            row, column = (start + step * speed).astype(int) % 80
            frame[row : row + 4, column : column + 4] = sprite
    return recording
