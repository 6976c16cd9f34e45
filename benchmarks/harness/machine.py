"""The hardware and the versions that a set of figures belongs to."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path

import psutil
import zmq

_PACKAGES = "tensorbroker", "numpy", "pyzmq", "msgpack", "lz4", "torch", "ale-py"


def describe() -> str:
    versions = [f"Python {platform.python_version()}", f"libzmq {zmq.zmq_version()}"]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions.append(f"{package} {importlib.metadata.version(package)}")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    memory = psutil.virtual_memory().total / 2**30
    return f"{_processor()}, {cores} cores, {memory:.0f} GiB, {platform.platform()}.\n{', '.join(versions)}."


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()
