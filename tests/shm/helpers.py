"""What the tests of queues, the store and shared memory have in common."""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import PATIENCE

LARGE = 512 << 10
"""Bytes that go through shared memory, where there is any."""

CHUNKED = 5 << 20
"""Bytes that cross a socket in several messages."""

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

one_transport = pytest.mark.parametrize("shm", [True], ids=["shm"])
"""For a test to which the transport can make no difference."""


def block(mark, size=LARGE):
    return np.full(size // 4, mark, np.int32)


def mark_of(array):
    """The one value that fills a block."""
    array = np.asarray(array)
    assert array.min() == array.max(), "the block is torn"
    return int(array.flat[0])


def drain(queue):
    """Every item that can be had now."""
    return [queue.pop(timeout=PATIENCE) for _ in range(len(queue))]


def pool_of(client):
    return client.stats()["broker"]["shm"]


def is_mapped(array):
    """Whether an array lies in one of a broker's segments."""
    address = np.asarray(array).ctypes.data
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "/tensorbroker-" in line
    raise AssertionError("the array is nowhere")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def forked(function, *args, exitcode=0):
    """Runs a function in a forked child during the block, and then waits for it to end with `exitcode`."""
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    child = multiprocessing.get_context("fork").Process(target=function, args=args)
    child.start()
    try:
        yield child
        child.join()
        assert child.exitcode == exitcode
    finally:
        child.kill()
        child.join()


def run_until_killed(function, *args):
    """Runs a function that calls `die` in a forked child."""
    with forked(function, *args, exitcode=-signal.SIGKILL):
        pass


@contextlib.contextmanager
def without_gc():
    """Memory that only the cycle collector would free stays taken."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
