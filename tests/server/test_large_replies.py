"""Replies that the broker makes in steps, as a client gets them."""

import numpy as np
import pytest

import tensorbroker as tb
from tests.helpers import numbered


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("settings", [{}, {"frames": {"obs": 1}}, {"frames": {"obs": 1}, "compress": False}], ids=str)
def test_a_batch_of_several_steps(connect, addresses, shm, shards, settings):
    client = connect(addresses[:shards], shm=shm)
    table = client.replay("t", capacity=100, alpha=1, **settings)
    table.insert(numbered(0, 100, 8), priorities=np.arange(1, 101))
    sample = table.sample(140_000, beta=1)
    n = sample.data["n"]
    assert (sample.data["obs"] == n[:, None]).all()
    assert len(set(sample.ids.tolist())) == 100
    np.testing.assert_allclose(sample.probabilities, (n + 1) / 5050, rtol=1e-5)
    np.testing.assert_allclose(sample.weights, 1 / (n + 1), rtol=1e-5)
    client.reset()


@pytest.fixture(scope="module")
def tight_broker():
    with tb.serve(limits={"header_bytes": 100_000, "value_bytes": 1_000_000}) as broker:
        yield broker


def test_a_store_is_listed_whole_though_its_keys_would_not_fit_a_header(connect, tight_broker, shm):
    store, rng = connect(tight_broker.address, shm=shm).store(), np.random.default_rng(0)
    expected = {f"{n:020}": n for n in range(10_000)}
    expected |= {f"array {size}": rng.bytes(size) for size in (257, 1000, 65_535, 65_536, 400_000)}
    entries = list(expected.items())
    for start in range(0, len(entries), 1000):
        store.update(entries[start : start + 1000])
    assert (list(store), list(store.items())) == (list(expected), entries)


def test_a_batch_may_be_larger_than_value_bytes(connect, tight_broker, shm):
    table = connect(tight_broker.address, shm=shm).replay("t", capacity=10)
    table.insert(numbered(0, 10, 1000))
    assert table.sample(512).data["obs"].shape == (512, 1000)


@pytest.mark.parametrize("settings", [{}, {"frames": {"obs": 1}}], ids=str)
def test_an_item_of_exactly_value_bytes_may_bring_a_priority(connect, tight_broker, shm, settings):
    table = connect(tight_broker.address, shm=shm).replay("t", capacity=2, alpha=1, **settings)
    items = np.random.default_rng(0).integers(0, 256, (2, 1_000_000), np.uint8)
    table.insert({"obs": items}, priorities=[0, 1])
    table.flush()
    assert (table.sample(1).data["obs"] == items[1]).all()
