"""The `fast` extra passes the same tests as a plain install."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tensorbroker as tb

_SUITES = [
    *(f"core/test_{name}.py" for name in ("sum_tree", "ring", "replay")),
    "images/test_storage.py",
    *(f"client/replay/test_{name}.py" for name in ("insert", "sample", "priorities")),
    "journal/test_model.py",
    "journal/test_formats.py",
    "core/test_compiled.py::test_the_stats_say_which_path_runs",
]


def test_the_stats_say_which_path_runs(client, request):
    assert client.stats()["broker"]["compiled"] is request.config.getoption("compiled")


def test_a_numba_that_does_not_work_leaves_the_plain_path(tmp_path, monkeypatch, capfd):
    (tmp_path / "numba.py").write_text("raise ImportError('it needs an older NumPy')")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.delenv("TENSORBROKER_COMPILED")
    with tb.serve() as broker, tb.connect(broker.address) as client:
        assert client.stats()["broker"]["compiled"] is False
    assert "it needs an older NumPy" in capfd.readouterr().err


@pytest.mark.system
@pytest.mark.timeout(600)
@pytest.mark.skipif(not importlib.util.find_spec("numba"), reason="needs the fast extra")
def test_the_replay_tests_pass_with_the_kernels():
    command = [sys.executable, "-m", "pytest", "-q", "--compiled", *(f"tests/{suite}" for suite in _SUITES)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
