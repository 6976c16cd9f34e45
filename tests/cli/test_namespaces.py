"""`tensorbroker namespaces` and `tensorbroker delete`."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from tensorbroker.cli import main
from tensorbroker.protocol import KINDS
from tests.helpers import numbered, stats_of

ODD = "[red]\x1b[2J\n"


def run(address, *words, exit_code=0):
    result = CliRunner().invoke(main, [*words, "--connect", address], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def listed(address):
    return json.loads(run(address, "namespaces", "--json"))


def test_the_namespaces_are_listed_with_their_bytes_and_their_clients(shared_broker, connect, namespace, monkeypatch):
    address, client, odd = shared_broker.address, connect(), connect(namespace=namespace + ODD)
    monkeypatch.setenv("TENSORBROKER_NAMESPACE", namespace)  # The command must not count itself.
    client.store()["k"] = np.zeros(250_000)
    odd.finish()
    figures = listed(address)[namespace]
    assert figures.pop("idle") >= 0
    assert figures == {
        "bytes": stats_of(client.store())["bytes"],
        "quota": None,
        "resources": 1,
        "clients": 1,
        "finished": False,
    }
    heading, *rows = run(address, "namespaces").splitlines()
    assert heading.split() == ["namespace", "bytes", "resources", "clients", "idle", "run"]
    assert [namespace, "2.0", "MB", "1", "1"] in [row.split()[:5] for row in rows]
    assert any(row.startswith(rf"{namespace}[red]\x1b[2J\n") and row.endswith("finished") for row in rows)
    assert "with 0 resources" in run(address, "delete", "--namespace", namespace + ODD)
    assert namespace + ODD not in listed(address)


def test_delete_says_what_it_freed_and_leaves_the_rest(shared_broker, client, namespace):
    address, flags = shared_broker.address, ("delete", "--namespace", namespace)
    client.store("twin")["k"] = client.store("single")["k"] = np.zeros(250_000)
    client.queue("twin", capacity=1).put(np.zeros(125_000))
    assert "--kind queue|store" in run(address, *flags, "--name", "twin", exit_code=1)
    assert "that name is of kind store" in run(address, *flags, "--name", "single", "--kind", "queue", exit_code=1)
    said = run(address, *flags, "--name", "twin", "--kind", "queue")
    assert f"deleted queue 'twin' of namespace '{namespace}' and freed 1.0 MB" in said
    assert "1 client is still connected" in said
    assert "deleted store 'single'" in run(address, *flags, "--name", "single")
    assert (len(client.store("twin")), len(client.store("single"))) == (1, 0)
    assert f"deleted namespace '{namespace}', with 1 resource, and freed 2.0 MB" in run(address, *flags)
    assert namespace not in listed(address)


def test_delete_deletes_nothing_that_was_not_named(shared_broker, client, namespace, monkeypatch):
    address, flags = shared_broker.address, ("delete", "--namespace", namespace)
    monkeypatch.setenv("TENSORBROKER_NAMESPACE", namespace)
    client.store("experience")["k"] = 1
    assert f"the nearest name is '{namespace}'" in run(address, "delete", "--namespace", namespace + "x", exit_code=1)
    assert "the nearest name is 'experience'" in run(address, *flags, "--name", "Experiance", exit_code=1)
    assert run(address, *flags, "--name", "x", "--kind", "queue", exit_code=1).endswith("has no queue 'x'\n")
    for words in ["delete"], ["delete", "--namespace", ""], [*flags, "--name", ""], [*flags, "--kind", "store"]:
        run(address, *words, exit_code=2)
    assert client.store("experience")["k"] == 1
    assert tuple(next(flag for flag in main.commands["delete"].params if flag.name == "kind").type.choices) == KINDS


@pytest.mark.system
def test_shards_are_added_up_and_deleted_from_only_if_all_answer(addresses, connect, namespace, vacant_address):
    table, joined = connect(addresses).replay("t", capacity=300_000), ",".join(addresses)
    table.insert(numbered(0, 30))
    table.flush()
    assert listed(joined)[namespace]["bytes"] == sum(stats_of(table, shard)["bytes"] for shard in range(3)) == 6_000_000
    broken = ",".join([*addresses[:2], vacant_address])
    run(broken, "delete", "--namespace", namespace, "--timeout", "1s", exit_code=1)
    assert len(table) == 30
    assert "freed 6.0 MB" in run(joined, "delete", "--namespace", namespace, "--name", "t")
    assert [stats_of(table, shard) for shard in range(3)] == [{}, {}, {}]
