"""Today's `train --resume` continues a run that a release saved."""

import json

import numpy as np
import pytest

pytestmark = [pytest.mark.system, pytest.mark.timeout(300)]

SMALL = {"apex": {"width": 16, "min_size": 200}, "acer": {"width": 16}}
RATES = {"apex": ["learning_rate"], "acer": ["policy_learning_rate", "critic_learning_rate", "level_rate"]}


def train(installation, algorithm, out, settings, *flags):
    """Any policy reaches a target of 1, so a run ends at its first evaluation, which follows an update."""
    changes = [f"--set={name}={value}" for name, value in settings.items()]
    before = installation.checked_pids()
    installation.run_command(
        "train", algorithm, "--env", "CartPole-v1", "--actors", 1, "--target", 1, "--out", out, *changes, *flags
    )
    assert len(installation.checked_pids() - before) >= 4, "the broker, learner and actor must have this version too"
    return json.loads((out / "result.json").read_text())


def arrays_in(path):
    with np.load(path) as archive:
        return {name: archive[name] for name in archive.files if name != "header.json"}


@pytest.mark.parametrize("algorithm", SMALL)
def test_a_released_run_resumes_with_its_network_optimizer_settings_and_counters(release, current, algorithm, tmp_path):
    before = train(release, algorithm, tmp_path, SMALL[algorithm], "--seed", 1)
    policy = arrays_in(tmp_path / "checkpoint.npz")

    # These rates are too small to move a weight, so the run must end with the network that it was given.
    frozen = dict.fromkeys(RATES[algorithm], 1e-30)
    after = train(current, algorithm, tmp_path, frozen, "--seed", 2, "--resume")

    assert after["settings"].items() >= (before["settings"] | frozen).items()
    assert after["updates"] > before["updates"] > 0
    assert after["env_steps"] >= before["env_steps"]
    assert len(after["curve"]) > len(before["curve"]) > 0
    for kept, point in zip(after["curve"], before["curve"], strict=False):
        assert kept.items() >= point.items()

    # The arrays are matched by value, because a later format is free to rename them.
    state = arrays_in(tmp_path / "resume.npz").values()
    for name, saved in policy.items():
        assert any(each.shape == saved.shape and np.allclose(each, saved, rtol=0, atol=1e-20) for each in state), name
    assert after["updates"] in [each.item() for each in state if each.ndim == 0], "the optimizer started anew"
