"""tensorbroker, through its public interface alone.

The first argument is the variant: shm, or over TCP one of tcp, fast, torch, keys and journal. The first
release runs this script too, for the workload `release`.
"""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tensorbroker as tb
from benchmarks import systems
from benchmarks.harness import workloads as w
from benchmarks.harness.keys import keygen
from benchmarks.harness.timing import Loop, background

_FILL = 500
_MAX_WAIT = 0.002


def actor(replay: tb.Replay, workload: str, size: int = w.INSERT_SIZE, *, tensors: bool = False) -> Loop:
    batches, priorities = w.batches(workload, size), w.priorities(size)
    feed = (_stamped if workload == "atari" else itertools.cycle)(batches)
    if tensors:
        from torch import from_numpy

        views = [{name: from_numpy(column) for name, column in batch.items()} for batch in batches]
        feed, priorities = (view for _, view in zip(feed, itertools.cycle(views))), from_numpy(priorities)
    loop = Loop(lambda: replay.insert(next(feed), priorities), size, replay.flush).warm()
    loop.drain()
    return loop


def learner(replay: tb.Replay, workload: str, size: int = w.SAMPLE_SIZE, *, tensors: bool = False) -> Loop:
    samples, priorities = replay.batches(size, beta=w.BETA, prefetch=2), w.priorities(size)
    if tensors:
        from torch import from_numpy

        priorities = from_numpy(priorities)
    return Loop(lambda: replay.update_priorities(next(samples).ids, priorities), size, replay.flush).warm()


def step_actor(replay: tb.Replay, workload: str, size: int = w.INSERT_SIZE) -> Loop:
    stream, feed = replay.stream(), w.play(workload)

    def add() -> None:
        for step in itertools.islice(feed, size):
            stream.add(step)

    loop = Loop(add, size, replay.flush).warm()
    loop.drain()
    return loop


def window_learner(replay: tb.Replay, workload: str, size: int) -> Loop:
    """It first fills whatever room the actors have left, since TorchRL's table is full."""
    fill(replay, workload, w.STEP_CAPACITY[workload])
    samples = replay.batches(size)

    def learn() -> None:
        assert next(samples).data["obs"].shape[:2] == (size, w.LENGTH)

    return Loop(learn, size).warm()


def fill(replay: tb.Replay, workload: str, steps: int) -> None:
    """Adds episodes until the table has so many steps. Each is marked, so that it shares no frame with another."""
    stream, episode = replay.stream(), w.episode(workload)
    for _ in range(len(replay), steps, w.EPISODE):
        episode["obs"][:, 0] += 1
        stream.extend(episode, last=True)
    replay.flush()
    assert len(replay) == steps, "the table holds less than its capacity"


def produce(queue: tb.Queue) -> None:
    item = np.ones(w.VIDEO_SHAPE, np.float32)
    while True:
        queue.put(item)


def put_in_background(items: systems.Items, queue: tb.Queue) -> None:
    for item in items:
        queue.put(item, wait=False)


def plain_rates(queue: tb.Queue, seconds: float) -> systems.Rates:
    """Fills the queue and empties it by turns. Each side's time ends once the broker has counted all its calls."""
    items = w.queue_items("items")[:_FILL]

    def timed(call: Callable[[w.Item], object], length: int) -> float:
        start = time.perf_counter()
        for item in items:
            call(item)
        assert len(queue) == length
        return time.perf_counter() - start

    def fill_and_empty() -> tuple[float, float]:
        return timed(queue.put, len(items)), timed(lambda _: queue.pop(), 0)

    fill_and_empty()
    spent: list[tuple[float, float]] = []
    Loop(lambda: spent.append(fill_and_empty())).rate(seconds)
    return dict(zip(("put", "pop"), (len(items) / np.mean(spent, axis=0)).tolist(), strict=True))


def ask(ready: Callable[[], None], actor: int, requests: tb.Queue, actions: tb.Store | tb.Queue) -> None:
    request, name = {"actor": actor, "obs": w.observation()}, str(actor)
    ready()
    while True:
        requests.put(request)
        if isinstance(actions, tb.Queue):
            actions.pop()
        else:
            actions.wait(name)
            del actions[name]


def inference_rates(client: tb.Client, seconds: float, *, by_queues: bool) -> systems.Rates:
    """This is the program of examples/central_inference.py, unless each actor has a queue for its actions."""
    names, policy = list(map(str, range(w.INFERENCE_ACTORS))), w.policy()
    requests, store = client.queue("requests", capacity=4 * len(names)), client.store("actions")
    queues = {name: client.queue(name, capacity=4) for name in names if by_queues}
    with (
        systems.started(ask, [(int(name), requests, queues.get(name, store)) for name in names]),
        requests.batches(len(names), max_wait=_MAX_WAIT, prefetch=0, timeout=systems.PATIENCE) as batches,
    ):

        def answer() -> int:
            batch = next(batches)
            actions = dict(zip(map(str, batch["actor"].tolist()), policy(batch["obs"]), strict=True))
            if by_queues:
                for name, action in actions.items():
                    queues[name].put(action, wait=False)
            else:
                store.set_many(actions)
            return len(actions)

        return systems.inference_rates(answer, seconds)


def follow(model: w.Batch, weights: tb.Weights) -> Iterator[int]:
    subscriber = weights.subscribe()
    yield 0
    while True:
        yield subscriber.load_into(model, wait=True)


def weights_rates(weights: tb.Weights, workload: str, seconds: float) -> systems.Rates:
    with systems.subscribers(workload, follow, weights) as wait:

        def deliver(model: w.Batch, version: int) -> None:
            weights.publish(model, version=version)
            wait()

        return systems.weights_rates(workload, deliver, seconds)


def replay_rates(client: tb.Client, variant: str, workload: str, seconds: float) -> systems.Rates:
    workload, uses = systems.uses_of(workload)
    pixels: dict[str, Any] = {"frames": {"obs": 2, "next_obs": 2}, "compress": variant != "shm"}
    replay = client.replay("t", capacity=w.CAPACITY[workload], alpha=w.ALPHA, **pixels if workload == "atari" else {})
    roles = (functools.partial(role, tensors=variant == "torch") for role in (actor, learner))
    return systems.replay_rates(*roles, seconds, replay, workload, uses=uses)


def step_settings(workload: str, *, compress: bool = True) -> dict[str, Any]:
    return {"frames": {"obs": 2}, "compress": compress} if workload == "films" else {}


def window_rates(client: tb.Client, variant: str, workload: str, seconds: float) -> systems.Rates:
    settings = step_settings(workload, compress=variant != "shm")
    replay = client.replay("t", capacity=w.STEP_CAPACITY[workload], length=w.LENGTH, **settings)
    return systems.replay_rates(step_actor, window_learner, seconds, replay, workload, uses=w.WINDOWED)


def measure(variant: str, workload: str, seconds: float) -> systems.Rates:
    with _connected(variant) as (broker, client):
        if workload == "store":
            return systems.store_rates(client.store(), seconds)
        if workload == "calls":
            with tb.connect(broker.address, shm=variant == "shm") as other:
                return systems.call_rates(client.store(), other.store(), seconds)
        if workload in ("items", "rollouts"):
            queue = client.queue(workload, capacity=w.QUEUE_CAPACITY)
            with queue.batches(w.QUEUE_BATCH, timeout=systems.PATIENCE) as batches:
                return systems.queue_rates(workload, batches.__next__, seconds, put_in_background, queue)
        if workload == "release":
            return plain_rates(client.queue("items", capacity=w.QUEUE_CAPACITY), seconds)
        if workload in ("inference", "inference-queues"):
            return inference_rates(client, seconds, by_queues=workload != "inference")
        if workload == "video":
            queue = client.queue("video", capacity=w.VIDEO_AHEAD)
            with background(produce, queue):
                return systems.stream_rates(queue.pop, seconds)
        if workload in w.MODELS:
            return weights_rates(client.weights("policy"), workload, seconds)
        if workload in w.STEP_CAPACITY:
            return window_rates(client, variant, workload, seconds)
        return replay_rates(client, variant, workload, seconds)


@contextlib.contextmanager
def _connected(variant: str) -> Iterator[tuple[tb.Broker, tb.Client]]:
    os.environ["TENSORBROKER_COMPILED"] = "1" if variant == "fast" else "0"
    with tempfile.TemporaryDirectory() as folder:
        key = keygen(folder) if variant == "keys" else None
        with (
            tb.serve(keys=key and folder, data_dir=folder if variant == "journal" else None) as broker,
            tb.connect(broker.address, key=key, shm=variant == "shm") as client,
        ):
            assert client.stats()["broker"]["compiled"] == (variant == "fast"), "the broker runs the other kernels"
            yield broker, client


def _stamped(batches: list[w.Batch]) -> Iterator[w.Batch]:
    """The batches for ever, marked anew on each pass, or we would gain from repeats that real play does not have."""
    rng = np.random.default_rng()
    while True:
        stamp = rng.integers(256, size=4, dtype=np.uint8)
        for batch in batches:
            batch["obs"][..., 0, :4] = batch["next_obs"][..., 0, :4] = stamp
            yield batch


if __name__ == "__main__":
    systems.main(functools.partial(measure, sys.argv.pop(1)))
