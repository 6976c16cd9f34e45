"""What `delta=True` and `named_tensors` cost, on a language model of 501 MB in bfloat16, over loopback.

Plain versions and those with `delta=True` take turns, each under a name of its own. A time runs from the call of
`publish` until a subscriber in another process has loaded the version. Extra memory is the peak of all that a fresh
subscriber has resident, shared pages too, less what it had with its own model filled.
"""

import functools
import re
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

import tensorbroker as tb
from benchmarks.harness import language_model as lm
from benchmarks.harness.figures import Effort, Row, Skipped, spread
from benchmarks.harness.timing import Start, processes, results

_TARGET_SLOWER, _TARGET_SPARE = 1.3, 64e6
_WARM_UP, _PATIENCE = 3, 300
_ROUTES = ("shared memory", True), ("TCP", False)


class Subscriber:
    def __init__(self, size: lm.Size, address: str, shm: bool) -> None:
        self._state, self._client = lm.zeros(size), tb.connect(address, shm=shm)
        self._subscribers = {name: self._client.weights(name).subscribe(push=False) for name in ("plain", "delta")}

    def load(self, name: str) -> float:
        self._subscribers[name].load_into(self._state, wait=True, timeout=_PATIENCE)
        return time.monotonic()

    def stream(self) -> tuple[int, float]:
        """Loads the model as an inference engine would. Returns the extra memory, and the seconds."""
        self._client.stats()
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before, started = _peak(), time.monotonic()
        for name, tensor in self._subscribers["plain"].named_tensors():
            self._state[name].copy_(tensor)
        return _peak() - before, time.monotonic() - started

    def checksum(self) -> int:
        return lm.checksum(self._state)


def run(effort: Effort) -> Iterator[Row]:
    if not psutil.LINUX:
        raise Skipped("it needs Linux")
    size = effort.pick(lm.FULL, quick=lm.QUICK)
    state = lm.drawn(size)
    for route, shm in _ROUTES:
        with tb.serve() as broker, tb.connect(broker.address, shm=shm) as client:
            make = functools.partial(Subscriber, size, broker.address, shm)
            with processes([make]) as subscriber:
                for share in 1, 0.01:
                    runs = [
                        [_deliver(client, subscriber, state, share, name) for name in ("delta", "plain")]
                        for _ in range(_WARM_UP + 2 * effort.runs + 1)
                    ]
                    yield _time_row(route, share, runs[_WARM_UP:])
            with processes([make]) as engine:
                (extra, seconds), largest = results(engine("stream"))[0], max(each.nbytes for each in state.values())
                assert results(engine("checksum")) == [lm.checksum(state)], "the model arrived changed"
        yield Row(
            f"{route}: extra memory of named_tensors",
            f"{extra / 1e6:.0f} MB, in {seconds:.2f} s; the largest tensor has {largest / 1e6:.0f} MB",
            f"at most that and {_TARGET_SPARE / 1e6:.0f} MB",
            extra <= largest + _TARGET_SPARE,
        )
    yield _disk_row(state)


def _deliver(client: tb.Client, subscriber: Start, state: lm.State, share: float, name: str) -> tuple[float, float]:
    """The seconds that `publish` took, and those until the version was loaded."""
    if name == "delta":
        lm.nudge(state, share)
    loads, started = subscriber("load", name), time.monotonic()
    client.weights(name).publish(state, delta=name == "delta")
    returned, loaded = time.monotonic(), results(loads)[0]
    assert results(subscriber("checksum")) == [lm.checksum(state)], "the model arrived changed"
    return returned - started, loaded - started


def _time_row(route: str, share: float, runs: list[list[tuple[float, float]]]) -> Row:
    calls, loads = ([delta[part] / plain[part] for delta, plain in runs] for part in range(2))
    seconds = statistics.median(plain[1] for _, plain in runs)
    figure = f"{route}, {share:.0%} changed: time with delta=True over plain"
    measured = f"{spread(loads)} of {seconds:.2f} s; the call alone {statistics.median(calls):.2f}x"
    if share < 1:
        return Row(figure, measured)
    worst = max(statistics.median(calls), statistics.median(loads))
    return Row(figure, measured, f"at most {_TARGET_SLOWER}x", worst <= _TARGET_SLOWER)


def _disk_row(state: lm.State) -> Row:
    with tempfile.TemporaryDirectory() as path, tb.serve(data_dir=path) as broker, tb.connect(broker.address) as client:
        sizes = []
        for _ in range(4):
            lm.nudge(state, 0.01)
            client.weights("w").publish(state, delta=True)
            client.weights("w").flush()
            sizes.append(sum(file.stat().st_size for file in Path(path).glob("*/*")))
    share = (sizes[-1] - sizes[0]) / (len(sizes) - 1) / lm.bytes_of(state)
    return Row("1% changed: what a version adds to the journal", f"{share:.2%} of the model")


def _peak() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
