"""Installed copies work outside the checkout: from a wheel or a git URL, without torch, and on the oldest libraries."""

import json
import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

import tensorbroker as tb

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]

# Between them, these use every required library.
REPRESENTATIVE = [
    "tests/wire",
    "tests/core/test_replay.py",
    "tests/client/replay/test_sample.py",
    "tests/images/test_corrupt.py",
    "tests/client/weights/test_weights.py",
    "tests/journal/test_formats.py",
    "tests/journal/test_frames.py",
    "tests/monitor/test_metrics.py",
    "tests/cli/test_commands.py",
    "tests/cli/test_stats.py",
]

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


def surroundings():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=surroundings(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder):
    venv.create(folder / "venv")
    return folder / "venv" / ("Scripts" if os.name == "nt" else "bin")


def install(scripts, *what):
    run(
        sys.executable, "-m", "pip", "--python", scripts / "python", "install", "-q", "--no-compile", *what, cwd=scripts
    )


def borrow(scripts):
    """Lends an environment what it lacks from this one, since torch is large. The link to the checkout is not lent."""
    packages = Path(
        run(scripts / "python", "-c", "import site; print(site.getsitepackages()[-1])", cwd=scripts).strip()
    )
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return packages


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, wheel, tmp_path):
    scripts = environment(tmp_path)
    install(scripts, "--no-deps", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    packages = borrow(scripts)
    where = run(scripts / "python", "-c", "import tensorbroker; print(tensorbroker.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    assert (packages / "tensorbroker" / "py.typed").exists()

    run(
        scripts / "tensorbroker", "train", "apex", "--env", "CartPole-v1", "--seconds", 10, "--out", "run", cwd=tmp_path
    )
    assert json.loads((tmp_path / "run" / "result.json").read_text())["updates"] > 0


@pytest.fixture(scope="module")
def plain(wheel, tmp_path_factory):
    """The scripts of an install with no extras."""
    scripts = environment(tmp_path_factory.mktemp("plain"))
    install(scripts, wheel)
    return scripts


def test_the_declared_dependencies_are_enough_for_a_broker_and_a_client(plain, tmp_path):
    script = """
import importlib.util, numpy, tensorbroker as tb
assert importlib.util.find_spec("torch") is None
with tb.serve(data_dir="data") as broker, tb.connect(broker.address) as client:
    replay = client.replay("t", capacity=8, frames={"obs": 2})
    replay.insert({"obs": numpy.full((2, 4, 8, 8), 7, numpy.uint8)})
    print(replay.sample(1).data["obs"].mean())
"""
    assert run(plain / "python", "-c", script, cwd=tmp_path).strip() == "7.0"
    assert "2 items" in run(plain / "tensorbroker", "inspect", "data", cwd=tmp_path)
    assert "train" in run(plain / "tensorbroker", "--help", cwd=tmp_path)


def test_a_broker_without_torch_serves_torch_clients(plain, vacant_address, shm, tmp_path):
    import torch

    run(plain / "python", "-c", "import importlib.util; assert not importlib.util.find_spec('torch')", cwd=tmp_path)
    command = [plain / "tensorbroker", "serve", "--bind", vacant_address, "--http", "127.0.0.1:0", "--data-dir", "data"]
    with subprocess.Popen(command, cwd=tmp_path, env=surroundings()) as broker:
        try:
            with tb.connect(vacant_address, shm=shm) as client:
                large = torch.randn(4, 1 << 16).bfloat16()  # NumPy, which is all that the broker has, lacks this dtype
                replay, queue = client.replay("t", capacity=4, alpha=1), client.queue("q", capacity=1)
                replay.insert({"x": large}, priorities=torch.tensor([0.0, 0.0, 1.0, 0.0]))
                queue.put(large)
                client.store()["k"] = large
                trained, copy = torch.nn.Linear(4, 2), torch.nn.Linear(4, 2)
                client.weights("w").publish(trained)
                client.weights("w").subscribe().load_into(copy, wait=True)
                replay.flush()

                exactly = {"rtol": 0, "atol": 0}
                torch.testing.assert_close(replay.sample(1).data["x"], large[2:3], **exactly)
                torch.testing.assert_close([queue.pop(), client.store()["k"]], [large, large], **exactly)
                torch.testing.assert_close(copy.state_dict(), trained.state_dict(), **exactly)
        finally:
            broker.terminate()


def test_the_lowest_declared_versions_work(wheel, tmp_path):
    if PROJECT["requires-python"] != ">={}.{}".format(*sys.version_info):
        pytest.skip("the oldest libraries have wheels for the oldest Python")
    lowest = {}
    for requirement in map(Requirement, PROJECT["dependencies"]):
        (lowest[requirement.name],) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    scripts = environment(tmp_path)
    install(scripts, wheel, *(f"{name}=={version}" for name, version in lowest.items()))
    borrow(scripts)

    ask = "import importlib.metadata, sys; print(*map(importlib.metadata.version, sys.argv[1:]))"
    found = run(scripts / "python", "-c", ask, *lowest, cwd=tmp_path).split()
    assert list(map(Version, found)) == list(map(Version, lowest.values()))
    run(scripts / "python", "-m", "pytest", "-q", "--basetemp", tmp_path / "tests", *REPRESENTATIVE, cwd=ROOT)
