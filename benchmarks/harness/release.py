"""The first release, read from git's history, for the figures that are set against it."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.harness.figures import Skipped
from tests.release import history

VERSION = "0.1.0"


def why_missing() -> str | None:
    return history.why_missing(VERSION)


def describe() -> str:
    return f"release {VERSION} (commit {history.RELEASES[VERSION][:7]})"


@functools.cache
def folder() -> Path:
    """With this folder first on its path, a process imports the release, and so does any broker that it starts."""
    if reason := why_missing():
        raise Skipped(reason)
    tree = Path(tempfile.mkdtemp(prefix="tensorbroker-release-"))
    atexit.register(shutil.rmtree, tree, ignore_errors=True)
    history.extract(VERSION, tree)
    packages, ask = tree / "broker", "import tensorbroker; print(tensorbroker.__file__)"
    found = subprocess.check_output([sys.executable, "-c", ask], env={**os.environ, "PYTHONPATH": str(packages)})
    if not Path(os.fsdecode(found.strip())).is_relative_to(packages):
        raise RuntimeError("the installed tensorbroker is imported ahead of the release, whatever the path says")
    return packages
