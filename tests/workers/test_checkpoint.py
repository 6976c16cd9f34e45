from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tensorbroker_workers import checkpoint, envs
from tensorbroker_workers.algorithms import load_policy
from tensorbroker_workers.apex.network import QNetwork
from tensorbroker_workers.apex.settings import Settings
from tensorbroker_workers.checkpoint import Checkpoint
from tensorbroker_workers.coordination import Plan
from tensorbroker_workers.errors import Mistake

SETTINGS = Settings(width=7)
PLAN = Plan("apex", "CartPole-v1", asdict(SETTINGS))
SMALL = Checkpoint(PLAN, {"updates": 1}, {"w": torch.ones(100)})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.npz"


def test_a_checkpoint_alone_rebuilds_its_network(path):
    network = QNetwork(envs.find("CartPole-v1"), SETTINGS)
    Checkpoint(PLAN, {"updates": 3}, network.state_dict()).save(path)
    loaded = Checkpoint.load(path)
    obs = torch.randn(5, 4)
    assert (loaded.plan, loaded.progress) == (PLAN, {"updates": 3})
    assert torch.equal(load_policy(loaded, envs.find(loaded.plan.env))(obs), network(obs))


@pytest.mark.parametrize("algorithm", ["apex", "acer"])
def test_a_checkpoint_of_format_1_still_rebuilds_its_network(algorithm):
    """These files stand for those that users have: never write them again."""
    loaded = Checkpoint.load(Path(__file__).parent / f"fixtures/format-1-{algorithm}.npz")
    network = load_policy(loaded, envs.find(loaded.plan.env))
    assert (loaded.plan.algorithm, loaded.plan.settings["width"], loaded.progress) == (algorithm, 3, {"updates": 3})
    assert all((parameter == 0.25).all() for parameter in network.parameters())


def test_an_interrupted_save_leaves_the_earlier_checkpoint(path, monkeypatch):
    def interrupted(file, **arrays):
        file.write(b"half")
        raise KeyboardInterrupt

    SMALL.save(path)
    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace(SMALL, progress={"updates": 2}).save(path)
    assert Checkpoint.load(path).progress == {"updates": 1}
    assert list(path.parent.iterdir()) == [path]


def test_another_format_is_refused_with_both_versions(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "FORMAT", 99)
        SMALL.save(path)
    with pytest.raises(Mistake, match="format 99, and this version reads 1"):
        Checkpoint.load(path)


def test_pickled_entries_are_refused(path):
    SMALL.save(path)
    with np.load(path) as archive:
        arrays = dict(archive)
    np.savez(path, **arrays, extra=np.array([{}], dtype=object))
    with pytest.raises(Mistake, match="not a checkpoint"):
        Checkpoint.load(path)


@pytest.mark.parametrize("keep", [0, 100, -10])
def test_a_cut_file_is_refused(path, keep):
    SMALL.save(path)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(Mistake, match="damaged"):
        Checkpoint.load(path)
