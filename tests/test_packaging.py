"""A wheel, and an install from a git URL, both work outside the checkout."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder):
    venv.create(folder / "venv")
    return folder / "venv" / ("Scripts" if os.name == "nt" else "bin")


def install(scripts, *what):
    run(sys.executable, "-m", "pip", "--python", scripts / "python", "install", "-q", *what, cwd=scripts)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains(source, wheel, tmp_path):
    scripts = environment(tmp_path)
    install(scripts, "--no-deps", wheel if source == "wheel" else f"git+{ROOT.as_uri()}")
    packages = Path(
        run(scripts / "python", "-c", "import site; print(site.getsitepackages()[-1])", cwd=tmp_path).strip()
    )
    # The dependencies are borrowed from this environment, since torch is large. Its link to the checkout is not.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(scripts / "python", "-c", "import tensorbroker; print(tensorbroker.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    assert (packages / "tensorbroker" / "py.typed").exists()

    run(
        scripts / "tensorbroker", "train", "apex", "--env", "CartPole-v1", "--seconds", 10, "--out", "run", cwd=tmp_path
    )
    assert json.loads((tmp_path / "run" / "result.json").read_text())["updates"] > 0


def test_the_declared_dependencies_are_enough_for_a_broker_and_a_client(wheel, tmp_path):
    scripts = environment(tmp_path)
    install(scripts, wheel)
    script = """
import importlib.util, numpy, tensorbroker as tb
assert importlib.util.find_spec("torch") is None
with tb.serve(data_dir="data") as broker, tb.connect(broker.address) as client:
    replay = client.replay("t", capacity=8, frames={"obs": 2})
    replay.insert({"obs": numpy.full((2, 4, 8, 8), 7, numpy.uint8)})
    print(replay.sample(1).data["obs"].mean())
"""
    assert run(scripts / "python", "-c", script, cwd=tmp_path).strip() == "7.0"
    assert "2 items" in run(scripts / "tensorbroker", "inspect", "data", cwd=tmp_path)
    assert "train" in run(scripts / "tensorbroker", "--help", cwd=tmp_path)
