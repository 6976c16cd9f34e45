"""This machine's own limits, and how far each headline figure is from them.

A limit is the best of several spells of 0.3 s: a copy between buffers already in use; a ZeroMQ DEALER and a ROUTER in
two Python processes over loopback, with nothing to encode; LZ4 on Pong frames. A figure's ceiling counts only the
copies, hops and compression that its row names, spread over every core where separate processes do them. No
bookkeeping is in it, not even the sum tree, so a ceiling is a yardstick that no system with priorities could reach.
"""

import itertools
import os
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import lz4.block
import numpy as np
import zmq

from benchmarks import throughput
from benchmarks.harness import peers, workloads as w
from benchmarks.harness.figures import Effort, Row, per_second
from benchmarks.harness.timing import Loop, background

_MB = 10**6
_WINDOW = 16  # frames of a stream in flight


class Bench:
    """Each method gives the seconds that one operation takes."""

    def __init__(self, effort: Effort, router: zmq.Socket[bytes]) -> None:
        self._effort, self._router = effort, router
        self._peer, _ = router.recv_multipart()

    def time(self, step: Callable[[], object], items: int = 1) -> float:
        loop = Loop(step, items).warm()
        return 1 / max(loop.rate(self._effort.pick(0.3, quick=0.01)) for _ in range(self._effort.runs))

    def copy(self, size: int) -> float:
        source, target = np.ones((2, size), np.uint8)
        return self.time(lambda: np.copyto(target, source))

    def read(self, size: int) -> float:
        return self.time(np.ones(size, np.uint8).max)

    def fetch(self, size: int, frames: int = 1) -> float:
        """For each frame, when one request is answered with that many."""
        request = [self._peer, f"{size} {frames}".encode()]

        def step() -> None:
            self._router.send_multipart(request)
            for _ in range(frames):
                self._router.recv()
                self._router.recv(copy=False)

        return self.time(step, frames)

    def each(self, function: Callable[[Any], object], inputs: list[Any]) -> float:
        return self.time(lambda: list(map(function, inputs)), len(inputs))


def run(effort: Effort) -> Iterator[Row]:
    film = [frame.tobytes() for frame in np.load(w.recording("pong"))[:1000]]
    small, atari = (w.size_of(w.batches(items, 1)[0]) for items in ("small", "atari"))
    models = {name: w.size_of(w.model(shapes)) for name, shapes in w.MODELS.items()}
    video, inserts = 4 * int(np.prod(w.VIDEO_SHAPE)), atari * w.INSERT_SIZE
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.rcvtimeo = 0, 60_000
        with background(_answer, router.bind_to_random_port("tcp://127.0.0.1")):
            bench = Bench(effort, router)
            trip, batch_trip = bench.fetch(64), bench.fetch(small * w.SAMPLE_SIZE)
            stream = bench.fetch(_MB, _WINDOW) / _MB
    sizes = small * w.INSERT_SIZE, models["six"], video, atari * w.SAMPLE_SIZE, models["large"]
    copy, read = {size: bench.copy(size) for size in sizes}, bench.read(inserts) / inserts
    compress = bench.each(lz4.block.compress, film)
    expand = bench.each(lz4.block.decompress, list(map(lz4.block.compress, film)))

    for size, seconds in copy.items():
        yield Row(f"memcpy of {size / _MB:.3g} MB", f"{size / seconds / 1e9:.1f} GB/s")
    yield Row(f"a read of {inserts / _MB:.3g} MB", f"{1e-9 / read:.1f} GB/s")
    yield Row("ZeroMQ round trip", f"{trip * 1e6:.0f} µs, or {batch_trip * 1e6:.0f} µs with 512 small items")
    yield Row("ZeroMQ stream of 1 MB frames", f"{1e-9 / stream:.2f} GB/s")
    yield Row("LZ4 of a Pong frame", f"{compress * 1e6:.2f} µs to compress, {expand * 1e6:.2f} µs to expand")

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    actors, loads = min(cores, w.ACTORS), 1 + w.SUBSCRIBERS / min(cores, w.SUBSCRIBERS)
    round_trip = "a round trip for each batch", batch_trip / w.SAMPLE_SIZE
    floors = {  # what must be done for an item, and the seconds that it takes
        ("small", "insert", "tcp"): ("its bytes streamed", small * stream),
        ("small", "sample", "tcp"): round_trip,
        ("small", "insert", "shm"): ("one copy", copy[small * w.INSERT_SIZE] / w.INSERT_SIZE / actors),
        ("small", "sample", "shm"): round_trip,
        ("atari", "insert", "tcp"): ("one read, and a frame compressed", (atari * read + compress) / actors),
        ("atari", "sample", "tcp"): ("seven frames expanded", (w.STACK + w.STEPS) * expand),
        ("atari", "sample", "shm"): ("one copy", copy[atari * w.SAMPLE_SIZE] / w.SAMPLE_SIZE),
        ("video", "stream", "shm"): ("one copy", copy[video]),
    }
    for name, size in models.items():
        floors[name, "weights", "shm"] = "nine copies", loads * copy[size]
        floors[name, "weights", "tcp"] = "nine copies and hops", loads * copy[size] + 9 * size * stream
    for workload, targets in throughput.TARGETS.items():
        for target in (target for target in targets if target.headline):
            work, seconds = floors[workload, target.figure, target.ours]
            rate = _rate(workload, target, effort)
            yield Row(target.title, f"{rate * seconds:.1%} of {per_second(1 / seconds)} ({work}): {per_second(rate)}")


def _rate(workload: str, target: throughput.Target, effort: Effort) -> float:
    runs = (peers.measure(target.ours, workload, throughput.seconds(effort), run) for run in range(effort.runs))
    return statistics.median(rates[target.figure] for rates in runs)


def _answer(port: int) -> None:
    dealer, payload = zmq.Context().socket(zmq.DEALER), memoryview(np.ones(_MB, np.uint8))
    dealer.connect(f"tcp://127.0.0.1:{port}")
    dealer.send(b"")
    while True:
        size, frames = map(int, dealer.recv().split())
        for frame in itertools.repeat(payload[:size], frames):
            dealer.send(frame, copy=False)
