"""Each example starts its own broker and checks its own result."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
ARGUMENTS = {"dqn": ["20"], "sb3_actors": ["150"]}  # enough updates to publish new weights, though not to learn
# These train until they have learned, import a large library, or start many processes that each import torch.
SLOW = {"hindsight", "post_training", "ppo", "sb3_actors", "six_networks", "ten_producers", "share_weights"}
NEEDS = {"sb3_actors": "stable_baselines3"}
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


@pytest.mark.parametrize(
    "example",
    [pytest.param(path, id=path.stem, marks=[pytest.mark.system] if path.stem in SLOW else []) for path in EXAMPLES],
)
def test_an_example_runs_cleanly(example, tmp_path):
    if example.stem in NEEDS and importlib.util.find_spec(NEEDS[example.stem]) is None:
        pytest.skip(f"needs {NEEDS[example.stem]}")
    command = [sys.executable, example, *ARGUMENTS.get(example.stem, [])]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_linked_from_the_docs(example):
    assert any(f"examples/{example.name})" in page.read_text("utf-8") for page in ROOT.glob("docs/**/*.md"))
