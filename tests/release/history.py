"""This module lists the releases, and reads their trees from git's history."""

import functools
import io
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

RELEASES = {
    "0.1.0": "d8eab209f2e39c5989dd37d4835a634ecca6c744",
}
"""Each release has one line here, with its version and its commit."""

ROOT = Path(__file__).parents[2]


def _git(*arguments, check=True):
    return subprocess.run(["git", "-C", ROOT, *arguments], capture_output=True, check=check)


@functools.cache
def why_missing(version):
    """The result says why a release cannot be read here, and is None if it can."""
    if not shutil.which("git"):
        return f"release {version} is read from the history, which needs git"
    if not (ROOT / ".git").exists():
        return f"release {version} is read from the history, and this tree is not a git clone"
    found = _git("rev-parse", "--quiet", "--verify", f"{RELEASES[version]}^{{commit}}", check=False)
    if found.returncode:
        advice = found.stderr.decode().strip() or "a shallow clone needs `git fetch --unshallow`"
        return f"git cannot find release {version}, commit {RELEASES[version][:7]}: {advice}"
    return None


def extract(version, folder):
    """This function writes a release's tree into a folder, or skips the test if the history lacks it."""
    if reason := why_missing(version):
        pytest.skip(reason)
    with zipfile.ZipFile(io.BytesIO(_git("archive", "--format=zip", RELEASES[version]).stdout)) as archive:
        archive.extractall(folder)


def released_files(*patterns, containing=""):
    """The result has a test parameter, `(version, path)`, for each matching file of each release."""
    parameters = []
    for version, commit in RELEASES.items():
        if reason := why_missing(version):
            parameters.append(pytest.param(version, None, id=version, marks=pytest.mark.skip(reason=reason)))
            continue
        found = _git("grep", "--files-with-matches", "--no-color", "-e", containing, commit, "--", *patterns)
        paths = [line.removeprefix(f"{commit}:") for line in found.stdout.decode().splitlines()]
        parameters += [pytest.param(version, path, id=f"{version}-{path}") for path in paths]
    return parameters
