import importlib

import pytest


@pytest.fixture
def kit(connect, monkeypatch, tmp_path, shared_broker, namespace):
    """`sb3_helpers`, with the shared broker and this test's namespace as the defaults."""
    pytest.importorskip("stable_baselines3")
    monkeypatch.setenv("TENSORBROKER_ADDRESS", shared_broker.address)
    monkeypatch.setenv("TENSORBROKER_NAMESPACE", namespace)
    monkeypatch.setenv("SB3_LOGDIR", str(tmp_path))  # Each learn() would leave a folder behind.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On busy cores, torch's threads wait for each other.
    helpers = importlib.import_module("tests.adapters.sb3_helpers")
    threads = helpers.torch.get_num_threads()
    helpers.torch.set_num_threads(1)
    yield helpers
    helpers.torch.set_num_threads(threads)


@pytest.fixture
def rl():
    return importlib.import_module("tests.adapters.torchrl_helpers")
