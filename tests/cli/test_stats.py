"""`tensorbroker stats`."""

import json

from click.testing import CliRunner

from tensorbroker.cli import main
from tests.support import numbered


def stats(*flags, **environment):
    return CliRunner().invoke(main, ["stats", "--timeout", "60", *flags], env={"COLUMNS": "200", **environment})


def test_json_has_the_brokers_figures(shared_broker, client, namespace):
    replay = client.replay("t", capacity=10)
    replay.insert(numbered(0, 3))
    replay.flush()
    printed = json.loads(stats("--json", TENSORBROKER_ADDRESS=shared_broker.address).stdout)
    assert printed.keys() == client.stats().keys()
    assert printed["namespaces"][namespace]["replay"]["t"]["size"] == 3


def test_the_table_has_a_row_for_each_thing(shared_broker, client, namespace):
    client.replay("experience", capacity=2000).insert(numbered(0, 1234))
    client.weights("policy").publish(0, version=7)
    rows = [line.split()[:4] for line in stats("--connect", shared_broker.address).stdout.splitlines()]
    assert [namespace, "replay", "experience", "1,234"] in rows
    assert [namespace, "weights", "policy", "v7"] in rows


def test_a_name_is_shown_as_text_and_cannot_drive_the_terminal(shared_broker, client):
    client.weights("[/bold]\x1b[2J").publish(0)
    printed = stats("--connect", shared_broker.address).stdout
    assert "[/bold]" in printed
    assert "\x1b[2J" not in printed


def test_an_absent_broker_is_a_one_line_error(vacant_address):
    result = stats("--connect", vacant_address, "--timeout", "0")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert vacant_address in result.stderr
