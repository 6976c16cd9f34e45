"""Today's commands against a released broker, and a released broker on today's backups."""

import pytest

import tensorbroker as tb
from tests.cli.test_namespaces import listed, run
from tests.helpers import contents, numbered

pytestmark = pytest.mark.system


def test_a_released_broker_is_listed_and_deleted_from_but_is_too_old_to_back_up(
    released_broker, connect, namespace, tmp_path
):
    address = released_broker.address
    connect(address).store()["k"] = bytes(1_000_000)
    figures = listed(address)[namespace]
    assert figures.pop("bytes") > 1_000_000
    assert figures == {"quota": None, "resources": 1, "clients": 1, "idle": None, "finished": False}
    assert "the broker is too old for broker.backup" in run(address, "backup", str(tmp_path / "b"), exit_code=1)
    assert not (tmp_path / "b").exists()
    assert "freed 1.0 MB" in run(address, "delete", "--namespace", namespace)
    assert namespace not in listed(address)


def test_a_release_opens_a_backup_that_holds_nothing_new(release, connect, tmp_path):
    with tb.serve() as broker:
        client = connect(broker.address)
        client.replay("t", capacity=4).insert(numbered(0, 6))
        client.queue("q", capacity=1).put(1)
        client.store()["k"] = 2
        run(broker.address, "backup", str(tmp_path / "b"))
    with release.serve("--data-dir", tmp_path / "b") as broker:
        client = connect(broker.address)
        assert (contents(client.replay("t")), len(client.queue("q")), client.store()["k"]) == ([2, 3, 4, 5], 1, 2)
