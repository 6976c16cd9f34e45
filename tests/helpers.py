"""Helpers that tests share."""

import contextlib
import heapq
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import psutil
import pytest

import tensorbroker as tb
from tensorbroker.protocol.settings import SHARD_SHIFT

PATIENCE = 60
"""Seconds after which a wait counts as a hang. No passing test waits this long."""

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs fork or signals")


@pytest.fixture
def client_on_each_transport(connect, shm):
    """`client = client_on_each_transport` makes a module's tests run with shared memory, and without."""
    return connect(shm=shm)


class Restartable:
    """A broker that can be killed, and started again at its address."""

    def __init__(self, address, **options):
        self.address, self.options, self.broker = address, options, None

    def start(self):
        self.broker = tb.serve(bind=self.address, **self.options)

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(self.broker.pid).kill()
        self.broker.close()


def until(condition, timeout=PATIENCE):
    """Waits for a condition to become true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


def stats_of(handle, shard=0):
    """The figures of one table, queue, store or weights, from its only broker or one shard. Empty until it exists."""
    connector = (handle._connector, *handle._connector.others)[shard]
    namespaces = connector.connection.call({"op": "broker.stats"}).result["stats"]["namespaces"]
    return namespaces.get(connector.options.namespace, {}).get(handle._kind, {}).get(handle.name, {})


def until_waiting(handle, count=1):
    """Waits until exactly `count` requests are parked on a resource."""
    until(lambda: stats_of(handle).get("waiting") == count)


def peak_memory():
    """The most bytes that this process has had resident, on Linux."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def numbered(start, stop, width=3):
    """A batch of items that each say which they are: `n`, and an `obs` that is filled with it."""
    n = np.arange(start, stop)
    return {"n": n, "obs": np.repeat(n.astype(np.float32)[:, None], width, axis=1)}


def contents(replay):
    """The `n` of each item in a small uniform table of `numbered` items, oldest first on each broker."""
    size, seen = len(replay), {}
    while len(seen) < size:
        sample = replay.sample(size)
        assert (sample.data["obs"] == sample.data["n"][:, None]).all(), "an item is torn"
        seen.update(zip(sample.ids.tolist(), sample.data["n"].tolist(), strict=True))
    shards = itertools.groupby(sorted(seen), lambda key: key >> SHARD_SHIFT)
    return list(heapq.merge(*([seen[key] for key in keys] for _, keys in shards)))


def in_thread(function, *args, **kwargs):
    """Starts a call on a thread that cannot hold up the exit, and returns its future."""
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_child(function, *args, method="fork"):
    """Calls a function in a `multiprocessing` child, waits for that to exit normally, and returns the result.

    With "spawn" the function must be at the top of a module, and the child pays for that module's imports.
    """
    if method == "fork" and not hasattr(os, "fork"):
        pytest.skip("needs fork")
    context = multiprocessing.get_context(method)
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_report, args=(writer, function, args))
    child.start()
    writer.close()
    try:
        assert reader.poll(PATIENCE), "the child hangs"
        failure, result = reader.recv()
        assert failure is None, f"the child failed:\n{failure}"
        child.join(PATIENCE)
        assert child.exitcode == 0, f"the child's exit code is {child.exitcode}"
        return result
    finally:
        child.kill()
        child.join()
        reader.close()


def _report(writer, function, args):
    try:
        writer.send((None, function(*args)))
    except BaseException:
        writer.send((traceback.format_exc(), None))


@contextlib.contextmanager
def start_python(*args, **options):
    """A running interpreter with text pipes on all three streams. It is killed when the block ends."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, args)], text=True, **{**pipes, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def start_script(source, *args, **options):
    """`start_python` for some indented source, which finds `args` in `sys.argv[1:]`."""
    return start_python("-u", "-c", textwrap.dedent(source), *args, **options)


def run_script(source, *args, **options):
    """Runs a script to its end, requires exit code 0, and returns its `stdout` and `stderr`."""
    with start_script(source, *args, **options) as process:
        stdout, stderr = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, f"the script's exit code is {process.returncode}:\n{stderr}"
    return subprocess.CompletedProcess(process.args, 0, stdout, stderr)
