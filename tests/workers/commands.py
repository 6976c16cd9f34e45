"""The worker commands, run as a user runs them."""

import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.helpers import until

PROGRAM = shutil.which("tensorbroker", path=sysconfig.get_path("scripts"))
ROOT = Path(__file__).parents[2]
CORRIDOR = "tests.workers.toys:Corridor-v0"
AIM = "tests.workers.toys:Aim-v0"
MADE = "tests.workers.toys:Made-v0"
LEVER = "tests.workers.toys:Lever-v0"
CUE = "tests.workers.toys:Cue-v0"


class Command:
    def __init__(self, process, log):
        self.process = process
        self._log = log
        self._seen = set()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        """Every process seen below this one so far."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return sorted(self._seen, key=lambda child: child.pid)

    def survivors(self):
        return [child for child in self.descendants() if _running(child)]

    def wait_until(self, condition):
        def met():
            if condition():
                return True
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.05)
                pytest.fail(f"the command exited early:\n{self.output}")
            return False

        until(met, timeout=90)

    def wait(self):
        """The exit code, once this process and every one below it have gone."""
        while self.process.returncode is None:
            self.descendants()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(0.25)
        until(lambda: not any(map(_running, self._seen)))
        return self.process.returncode


@contextlib.contextmanager
def command(*arguments, program=(PROGRAM,), cwd=None):
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "output")
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*map(str, (*program, *arguments))],
                stdout=file,
                stderr=file,
                env=environment(),
                cwd=cwd,
                start_new_session=True,  # a group of its own, for Ctrl-C
            )
        started = Command(process, log)
        try:
            yield started
        finally:
            for child in started.survivors():
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
            process.kill()
            process.wait()


def environment():
    """Lets a child process import the toy environments."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


def result(out):
    return json.loads((out / "result.json").read_text())


def _running(child):
    try:
        return child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
