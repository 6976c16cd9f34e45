"""Uses each part of the product once, in the current folder. It needs only the required libraries."""

import contextlib
import re
import subprocess
import sys

import numpy as np

import tensorbroker as tb
from tensorbroker import _posix

LARGE = np.arange(1 << 20, dtype=np.float64)  # it would take shared memory, and does take chunks
FRAMES = np.random.default_rng(0).integers(0, 255, (64, 4, 32, 32), np.uint8)
FRAMES[:, :2, 4:] = 0  # half of the frames compress, and the others travel as they are


@contextlib.contextmanager
def refused(words):
    try:
        yield
    except tb.Error as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing was refused with {words!r}")


def command(line):
    done = subprocess.run([sys.executable, "-m", "tensorbroker", *line.split()], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout


def write(client):
    replay = client.replay("t", capacity=64, alpha=0.6, frames={"obs": 2})
    for _ in range(3):
        replay.insert({"obs": FRAMES, "n": np.arange(64)})
    replay.update_priorities(replay.sample(8).ids, np.ones(8))
    replay.flush()
    queue = client.queue("q", capacity=4)
    queue.put(LARGE)
    with queue.reserve(like=LARGE) as out:
        out[:] = LARGE
    for _ in range(6):  # enough for the journal to remove files that it has written
        client.store()["k"] = LARGE
        client.weights("w").publish({"w": LARGE})
    client.store("deleted")["k"] = 1
    client.store("deleted").delete()
    with contextlib.nullcontext() if _posix.HAS_SHARED_MEMORY else refused("shared memory"):
        client.store().shared("live", like=LARGE)


def read(client):
    sample = client.replay("t").sample(16).data
    assert np.array_equal(sample["obs"], FRAMES[sample["n"]])
    with client.replay("t").batches(16) as batches:
        sample = next(batches).data
        assert np.array_equal(sample["obs"], FRAMES[sample["n"]])
    with client.queue("q").batches(2) as batches:
        assert np.array_equal(next(batches), [LARGE, LARGE])
    assert np.array_equal(client.store()["k"], LARGE) and not len(client.store("deleted"))
    target = {"w": np.zeros_like(LARGE)}
    assert client.weights("w").subscribe().load_into(target, wait=True) == 6
    assert np.array_equal(target["w"], LARGE)


def main():
    assert ("--shared-memory" in sys.argv) == _posix.HAS_SHARED_MEMORY
    command("keygen keys")
    try:
        started = command(
            "serve --daemon --pid-file b.pid --bind 127.0.0.1:0 --http 127.0.0.1:0 --keys keys --data-dir data "
            "--fsync always"
        )
        address = re.search(r"tcp://[\d.:]+", started)[0]
        with tb.connect(address, key="keys/client.key") as client:
            write(client)
        with refused("another broker"):
            tb.serve(data_dir="data")
        assert "default" in command(f"stats --connect {address} --key keys/client.key")
    finally:
        stopped = command("stop --pid-file b.pid")
    assert stopped == "stopped\n"
    assert "64 items" in command("inspect data")
    with tb.serve(data_dir="data") as broker, tb.connect(broker.address) as client:
        read(client)


if __name__ == "__main__":
    main()
