"""The tour on the newest Python that can be had with the required libraries, and on the newest free-threaded one."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import psutil
import pytest

from tensorbroker import _posix
from tests.helpers import PATIENCE

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
REQUIRED = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
CONDA_FORGE = "--override-channels", "--channel", "conda-forge"
SLOW_TO_BUILD = "numpy,cramjam,pyzmq"  # the others take seconds to build for a Python that has no wheels yet
MOST_TRIED = 2

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


class Failed(Exception):
    """A command failed, or took too long."""


def run(*command, timeout=PATIENCE, **options):
    """A command's output. It goes through a file, since a daemon or a compiler would keep a pipe open."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options) as process:
            try:
                process.wait(timeout)
            except subprocess.TimeoutExpired:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()
                raise Failed(f"it took over {timeout} s: {' '.join(process.args)[:200]}") from None
        output.seek(0)
        text = output.read()
    if process.returncode:
        raise Failed(text.strip())
    return text


def offered(suffix):
    """The final releases after this Python's that conda-forge has in such a build, newest first."""
    found = run("micromamba", "search", *CONDA_FORGE, "--json", f"python>=3.{sys.version_info.minor + 1}")
    packages = json.JSONDecoder().raw_decode(found, found.index("{"))[0]["result"]["pkgs"]
    builds = (re.fullmatch(rf"3\.(\d+)\.\d+ .*_cp3\d+{suffix}", f"{p['version']} {p['build']}") for p in packages)
    return sorted({int(build[1]) for build in builds if build}, reverse=True)


def create(minor, suffix, folder):
    """An environment with that Python and the required libraries.

    lz4 has no wheel for a new Python. Where pkg-config finds liblz4, only its bindings are compiled, in seconds.
    Such a wheel is of no use outside this environment, so pip must not cache it.
    """
    wanted = f"python=3.{minor}.*=*_cp3{minor}{suffix}", "pip", "lz4-c", "pkg-config"
    run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *CONDA_FORGE, *wanted)
    python = folder / ("python.exe" if os.name == "nt" else "bin/python")
    options = "--quiet", "--no-compile", "--no-cache-dir", "--prefer-binary", "--only-binary", SLOW_TO_BUILD
    environment = {**os.environ, "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    run(python, "-I", "-m", "pip", "install", *options, *REQUIRED, env=environment, timeout=4 * PATIENCE)
    return python


def newest(suffix, folder):
    if not shutil.which("micromamba"):
        pytest.skip("needs micromamba, to get a newer Python")
    try:
        minors = offered(suffix)
    except Failed as error:
        pytest.skip(f"conda-forge cannot be searched: {str(error)[-300:]}")
    reasons = []
    for minor in minors[:MOST_TRIED]:
        try:
            return create(minor, suffix, folder / f"3.{minor}")
        except Failed as error:
            reasons.append(f"3.{minor}{suffix} cannot be had with the required libraries: {str(error)[-300:]}")
    return pytest.skip("; ".join(reasons) or "conda-forge has no such build that is newer than this Python")


@pytest.fixture(params=["", "t"], ids=["standard", "free-threaded"])
def python(request, tmp_path_factory):
    """The interpreter, and the environment to run it in."""
    folder = tmp_path_factory.mktemp("python")
    try:
        # A library that does not declare itself safe would otherwise turn the GIL back on.
        gil = {"PYTHON_GIL": "0"} if request.param else {}
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        yield newest(request.param, folder), inherited | gil
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def test_the_client_and_the_broker_work_on_the_newest_python(python, tmp_path):
    executable, environment = python
    print(run(executable, "-VV"))
    run(executable, "-I", "-m", "pip", "install", "--quiet", "--no-deps", ROOT)
    arguments = ["--shared-memory"] if _posix.HAS_SHARED_MEMORY else []
    assert run(executable, HERE / "tour.py", *arguments, cwd=tmp_path, env=environment, timeout=2 * PATIENCE) == ""
    log = (tmp_path / "b.log").read_text("utf-8").splitlines()
    assert log[-1].endswith("stopped")
    assert [line for line in log if " INFO " not in line and "shared memory is unavailable" not in line] == []
