"""The work that every compared system is given."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Batch = dict[str, Array]
Item = dict[str, Any]

ROOT = Path(__file__).resolve().parents[2]

ACTORS, INSERT_SIZE, SAMPLE_SIZE = 4, 50, 512
ALPHA, BETA = 0.6, 0.4
CAPACITY = {"small": 1_000_000, "atari": 20_000}
STACK, STEPS = 4, 3
VIDEO_SHAPE, VIDEO_AHEAD = (25, 224, 224, 3), 4  # float32: 15 MB an item
SUBSCRIBERS = 8
MODELS = {"six": [(256, 256), (256,)] * 18, "large": [(1024, 512)] * 50}  # float32: 4.7 MB and 105 MB
STAMP = "p0"
"""The tensor of a model whose first element is its version."""
QUEUE_BATCH, QUEUE_CAPACITY = 32, 1024
CALL_BYTES = 64
INFERENCE_ACTORS, OBSERVATION_SIZE, ACTIONS = 8, 64, 6
WINDOWS, LENGTH, EPISODE = 16, 64, 2000  # A sample has so many windows, and the other two count steps.
STEP_CAPACITY = {"windows": 1_000_000, "films": 100_000}

_TRANSITIONS = 1000
_ROLLOUT_STEPS = 20
_RECORDED_FRAMES = 5000


class Use(NamedTuple):
    """A way to use a table: the sizes of its inserts and its samples, and whether they run at once or in turn."""

    insert: int = INSERT_SIZE
    sample: int | None = SAMPLE_SIZE
    at_once: bool = False


PLAIN = {"": Use()}
USES = PLAIN | {
    "one transition at a time": Use(1, None),
    "batches of 32": Use(32, 32),
    "both at once": Use(at_once=True),
}
WINDOWED = {"": Use(sample=WINDOWS)}


def batches(workload: str, size: int = INSERT_SIZE) -> list[Batch]:
    """An actor's consecutive inserts: control transitions of 165 B, or stacked Pong ones of 56 KB."""
    rng, count = np.random.default_rng(0), _TRANSITIONS // size * size
    if workload == "small":
        widths = {"obs": 17, "next_obs": 17, "action": 6}
        fields = {name: rng.random((count, width), np.float32) for name, width in widths.items()}
    else:
        film, stacks = np.load(recording("pong")), np.arange(count)[:, None] + np.arange(STACK)
        fields = {"obs": film[stacks], "next_obs": film[stacks + STEPS], "action": rng.integers(6, size=count)}
    fields |= {"reward": rng.random(count, np.float32), "done": np.zeros(count, bool)}
    starts = range(0, count, size)
    return [{name: column[start : start + size] for name, column in fields.items()} for start in starts]


def queue_items(workload: str) -> list[Item]:
    """A producer's consecutive puts, each with a reward of its own: steps of 290 B, or Pong rollouts of 140 KB."""
    rng = np.random.default_rng(0)
    if workload == "rollouts":
        frames = np.load(recording("pong"))[:_ROLLOUT_STEPS].copy()
        fields = {"obs": frames, "action": rng.integers(6, size=_ROLLOUT_STEPS)}
        rewards = list(rng.random((_TRANSITIONS, _ROLLOUT_STEPS), np.float32))
    else:
        fields = {"obs": rng.random(64, np.float32), "action": rng.random(6, np.float32)}
        rewards = rng.random(_TRANSITIONS).tolist()
    return [{**fields, "reward": reward} for reward in rewards]


def episode(workload: str) -> Batch:
    """One environment's steps, time first. Each is 96 B of control, or has one Pong frame as its observation."""
    rng = np.random.default_rng(0)
    obs = np.load(recording("pong"))[:EPISODE].copy() if workload == "films" else rng.random((EPISODE, 17), np.float32)
    return {"obs": obs, "action": rng.random((EPISODE, 6), np.float32), "reward": rng.random(EPISODE, np.float32)}


def play(workload: str) -> Iterator[Item]:
    """The episode's steps one by one, for ever. Its frames are marked anew on each pass, so that no pass repeats."""
    rng, fields = np.random.default_rng(), episode(workload)
    steps = [{name: column[time] for name, column in fields.items()} for time in range(EPISODE)]
    while True:
        if workload == "films":
            fields["obs"][:, 0, :4] = rng.integers(256, size=4, dtype=np.uint8)
        yield from steps


def stacked(items: list[Item]) -> Batch:
    """NumPy makes an array of a list of small arrays sooner than it stacks them."""
    return {name: np.array([item[name] for item in items]) for name in items[0]}


def observation() -> Array:
    return np.random.default_rng(0).random(OBSERVATION_SIZE, np.float32)


def policy() -> Callable[[Array], list[int]]:
    """One linear layer, which gives an action for each of a batch of observations, and takes next to no time."""
    layer = np.random.default_rng(0).random((OBSERVATION_SIZE, ACTIONS), np.float32)
    return lambda observations: (observations @ layer).argmax(axis=1).tolist()


def priorities(count: int) -> Array:
    return np.random.default_rng(0).uniform(0.01, 1, count).astype(np.float32)


def model(shapes: list[tuple[int, ...]]) -> Batch:
    rng = np.random.default_rng(0)
    return {f"p{index}": rng.random(shape, np.float32) for index, shape in enumerate(shapes)}


def size_of(tree: Batch) -> int:
    return sum(array.nbytes for array in tree.values())


def read_every_page(item: Array) -> float:
    """The least that a consumer of a large item does."""
    return float(item.reshape(-1)[:: 4096 // item.itemsize].sum())


def recording(game: str) -> Path:
    """A .npy file of real 84x84 frames from random play, recorded on first use."""
    path = ROOT / "runs" / "frames" / f"{game}.npy"
    if not path.exists():
        from ale_py.vector_env import AtariVectorEnv

        env = AtariVectorEnv(game, num_envs=1)
        env.reset(seed=0)
        actions = np.random.default_rng(0).integers(env.single_action_space.n, size=(_RECORDED_FRAMES, 1))
        film = np.stack([env.step(action)[0][0, -1].copy() for action in actions])
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, film)
    return path
