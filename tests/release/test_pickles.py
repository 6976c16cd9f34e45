"""Objects that a release pickled work with today's package. Each test loads only the file that it had written."""

import pytest

pytestmark = pytest.mark.system


@pytest.fixture
def released_client(released_interpreter, released_broker, namespace):
    with released_interpreter.connect(released_broker.address, namespace=namespace) as client:
        yield client


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.pickle"


@pytest.mark.parametrize("table", ["prioritized", "uniform"], ids=["arrays", "tensors"])
def test_a_pickled_sample_keeps_its_fields(released_client, current_interpreter, path, table):
    released_client.run("tables.write", table)
    released_client.run("pickles.save_sample", table, path)
    current_interpreter.call("pickles.check_fields", "Sample", path)


def test_a_pickled_version_keeps_its_fields(released_client, current_interpreter, path):
    released_client.run("weights.publish", 1)
    released_client.run("pickles.save_version", path)
    current_interpreter.call("pickles.check_fields", "Version", path)


@pytest.mark.parametrize("num_envs", [None, 3], ids=["single", "vector"])
def test_a_half_filled_nstep_carries_on(released_interpreter, current_interpreter, path, num_envs):
    released_interpreter.call("pickles.save_nstep", num_envs, path)
    current_interpreter.call("pickles.check_nstep", num_envs, path)
