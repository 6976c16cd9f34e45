"""Reverb by its fastest documented paths: a StructuredWriter, which sends each frame once, and a TrajectoryDataset."""

import itertools
from collections.abc import Iterator
from typing import Any

import reverb
import tensorflow as tf
from reverb import structured_writer

from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.timing import Loop

_TABLE = "table"
_SCALARS = "action", "reward", "done"


def actor(address: str, workload: str, size: int) -> Loop:
    stacked = workload == "atari"
    steps = [
        {
            "obs": batch["obs"][row, -1] if stacked else batch["obs"][row],
            **{name: batch[name][row] for name in _SCALARS},
        }
        for batch in w.batches(workload)
        for row in range(w.INSERT_SIZE)
    ]
    history = structured_writer.create_reference_step(steps[0])
    pattern = {
        "obs": history["obs"][-w.STACK - w.STEPS : -w.STEPS] if stacked else history["obs"][-2],
        "next_obs": history["obs"][-w.STACK :] if stacked else history["obs"][-1],
        **{name: history[name][-1] for name in _SCALARS},
    }
    return _writing(address, pattern, itertools.cycle(steps))


def step_actor(address: str, workload: str, size: int) -> Loop:
    """Every step ends a window, which refers to the steps that the server already has."""
    systems.keep_freed_memory()
    feed = w.play(workload)
    history = structured_writer.create_reference_step(next(feed))
    return _writing(address, {name: column[-w.LENGTH :] for name, column in history.items()}, feed)


def _writing(address: str, pattern: dict[str, Any], feed: Iterator[w.Item]) -> Loop:
    """The writer takes one step at a time whatever the size, and is held back only every 50, which suits it best."""
    writer = reverb.Client(address).structured_writer([structured_writer.create_config(pattern, _TABLE)])

    def insert() -> None:
        for step in itertools.islice(feed, w.INSERT_SIZE):
            writer.append(step)
        writer.flush(block_until_num_items=10 * w.INSERT_SIZE)

    return Loop(insert, w.INSERT_SIZE, writer.flush).warm()


def learner(address: str, workload: str, size: int) -> Loop:
    like = {name: column[0] for name, column in w.batches(workload)[0].items()}
    samples = _samples(address, like, size, 2 * w.SAMPLE_SIZE)
    client, priorities = reverb.Client(address), w.priorities(size).tolist()

    def learn() -> None:
        client.mutate_priorities(_TABLE, dict(zip(next(samples).info.key.tolist(), priorities, strict=True)))

    return Loop(learn, size).warm()


def window_learner(address: str, workload: str, size: int) -> Loop:
    systems.keep_freed_memory()
    like = {name: column[: w.LENGTH] for name, column in w.episode(workload).items()}
    return Loop(_samples(address, like, size, 2 * size).__next__, size).warm()


def _samples(address: str, like: w.Item, size: int, in_flight: int) -> Iterator[Any]:
    dataset = reverb.TrajectoryDataset(
        address,
        _TABLE,
        shapes={name: tf.TensorShape(field.shape) for name, field in like.items()},
        dtypes={name: tf.as_dtype(field.dtype) for name, field in like.items()},
        max_in_flight_samples_per_worker=in_flight,
    )
    return dataset.batch(size).prefetch(2).as_numpy_iterator()


def measure(workload: str, seconds: float) -> systems.Rates:
    if workload in w.STEP_CAPACITY:
        roles, uses = (step_actor, window_learner), w.WINDOWED
        server = _serve(reverb.selectors.Uniform(), w.STEP_CAPACITY[workload])
    else:
        roles, (workload, uses) = (actor, learner), systems.uses_of(workload)
        server = _serve(reverb.selectors.Prioritized(w.ALPHA), w.CAPACITY[workload])
    return systems.replay_rates(*roles, seconds, f"127.0.0.1:{server.port}", workload, uses=uses)


def _serve(sampler: Any, capacity: int) -> reverb.Server:
    table = reverb.Table(_TABLE, sampler, reverb.selectors.Fifo(), capacity, reverb.rate_limiters.MinSize(1))
    return reverb.Server([table])


if __name__ == "__main__":
    systems.main(measure)
