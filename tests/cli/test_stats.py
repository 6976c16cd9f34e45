"""`tensorbroker stats`."""

import json
import re

import pytest
from click.testing import CliRunner
from rich.cells import cell_len

import tensorbroker as tb
from tensorbroker.cli import main
from tests.helpers import in_thread, numbered, until


def invoke(*flags, charset="utf-8", **environment):
    runner = CliRunner(charset=charset)
    return runner.invoke(main, ["stats", "--timeout", "60", *map(str, flags)], env={"COLUMNS": "200", **environment})


@pytest.fixture
def stats(shared_broker, namespace):
    """What the command prints of this test's namespace."""

    def stats(*flags, **options):
        result = invoke("--connect", shared_broker.address, "--namespace", namespace, *flags, **options)
        assert result.exit_code == 0, result.exception
        return result.stdout

    return stats


def rows(printed, heading):
    """The rows of the table with this first heading, each a dict by heading."""
    table = next(part for part in printed.split("\n\n") if part.startswith(f"{heading}  "))
    headings, *cells = (re.split(" {2,}", line) for line in table.splitlines() if "  " in line)
    return [dict(zip(headings, row, strict=True)) for row in cells]


def fill(client, name="experience"):
    replay = client.replay(name, capacity=2000)
    replay.insert(numbered(0, 1234))
    replay.sample(100)


def test_json_has_the_brokers_figures(shared_broker, client, namespace):
    fill(client)
    printed = json.loads(invoke("--json", TENSORBROKER_ADDRESS=shared_broker.address).stdout)
    assert printed.keys() == client.stats().keys()
    assert printed["namespaces"][namespace]["replay"]["experience"]["size"] == 1234


def test_each_kind_has_a_table_with_its_limits_beside_its_usage(stats, client):
    fill(client)
    client.queue("rollouts", capacity=8, max_bytes=2_000_000).put(1)
    client.weights("policy").publish(0, version=7)
    client.store("board").set_many({"a": 1, "b": 2})
    printed = stats()
    assert rows(printed, "table")[0].items() >= {"table": "experience", "items": "1,234 of 2,000"}.items()
    assert rows(printed, "queue")[0]["items"] == "1 of 8"
    assert rows(printed, "queue")[0]["data"].endswith(" of 2.0 MB")
    assert rows(printed, "weights")[0]["version"] == "v7"
    assert rows(printed, "store")[0]["keys"] == "2"


def test_one_call_shows_rates(stats, client):
    fill(client)
    (table,) = rows(stats(), "table")
    inserts, samples = (float(table[heading].replace(",", "")) for heading in ("inserts/s", "samples/s"))
    assert inserts / samples == pytest.approx(12.34, rel=0.02)


def test_the_diagnosis_is_on_top(brisk_broker, connect, namespace):
    def top():
        return invoke("--connect", brisk_broker.address, "--namespace", namespace).stdout.split("\n\n")[0]

    assert "There is no namespace" in top()
    client = connect(brisk_broker.address)
    until(lambda: top() == "Nothing is wrong.")
    in_thread(client.replay("experiense").sample, 1)
    until(lambda: re.search(f"^! {namespace}: .*experiense", top(), re.MULTILINE))
    assert "Findings in other namespaces: " in invoke("--connect", brisk_broker.address, "--namespace", "x").stdout


def test_clients_come_in_pages(stats, connect):
    for number in range(3):
        connect(name=f"actor-{number}").store()["k"] = number
    first, last = stats("--limit", 2), stats("--limit", 2, "--offset", 2)
    assert [row["client"] for row in rows(first, "client")] == ["actor-0", "actor-1"]
    assert "1 to 2 of 3 connected clients; --offset 2 for the next" in first
    assert [row["client"] for row in rows(last, "client")] == ["actor-2"]
    assert "--offset" not in last
    assert "none on this page" in stats("--offset", 3)


def test_it_says_who_left_and_why(stats, connect):
    with connect(name="actor") as client:
        fill(client)
    until(lambda: "\nleft  " in stats())
    assert rows(stats(), "left")[0].items() >= {"left": "actor", "why": "closed", "items in": "1,234"}.items()


@pytest.mark.parametrize("width", [30, 50, 80])
def test_a_narrow_terminal_loses_columns_and_the_ends_of_names_but_no_digits(stats, connect, width):
    fill(connect(name="俳優" * 40), name="experience-" * 20)
    printed = stats(COLUMNS=str(width))
    assert max(map(cell_len, printed.splitlines())) <= width
    (table,) = rows(printed, "table")
    assert (table["table"][:10], table["items"]) == ("experience", "1,234 of 2,000")


def test_a_pipe_gets_every_column(stats, client):
    fill(client)
    assert "mean age" not in stats(COLUMNS="80")
    assert "mean age" in stats(COLUMNS=None)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("<script>'\"", "<script>'\""),
        ("[/bold][red]:smile:", "[/bold][red]:smile:"),
        ("a\nb\rc", r"a\nb\rc"),
        ("\x1b[2J\x1b]0;x\x07\x9b", r"\x1b[2J\x1b]0;x\x07\x9b"),
        ("\u202eabc", r"\u202eabc"),
    ],
    ids=["html", "markup", "newlines", "escapes", "bidi"],
)
def test_names_are_text_and_cannot_drive_the_terminal(shared_broker, connect, name, shown):
    client = connect(namespace=name, name=name)
    fill(client, name)
    client.queue(name, capacity=1).put(1)
    client.store(name)["k"] = 1
    client.weights(name).publish(0)
    flags = "--connect", shared_broker.address, "--namespace", name
    printed, as_json = invoke(*flags).stdout, invoke(*flags, "--json").stdout
    client.reset()
    for heading in "table", "queue", "store", "weights", "client":
        assert rows(printed, heading)[0][heading] == shown
    assert re.search(f"^namespace {re.escape(shown)}", printed, re.MULTILINE)
    assert (printed + as_json).replace("\n", "").isprintable()


def test_a_name_outside_the_outputs_encoding_is_escaped(stats, client):
    fill(client, "経験")
    assert rows(stats(charset="cp1252"), "table")[0]["table"] == r"\u7d4c\u9a13"


def test_it_takes_a_key_and_shows_the_journal(tmp_path):
    CliRunner().invoke(main, ["keygen", str(tmp_path / "keys")])
    with tb.serve(keys=tmp_path / "keys", data_dir=tmp_path / "data") as broker:
        printed = invoke("--connect", broker.address, "--key", tmp_path / "keys" / "client.key").stdout
        refused = invoke("--connect", broker.address, "--watch")
    assert "No tables, queues, stores or weights yet." in printed
    assert re.search("^journal .* in .*data", printed, re.MULTILINE)
    assert refused.exit_code == 1
    assert "key" in refused.stderr


@pytest.mark.parametrize("flags", [("--interval", 0), ("--interval", "inf"), ("--limit", 1001), ("--offset", -1)])
def test_a_flag_out_of_range_is_named(flags):
    result = invoke("--watch", *flags)
    assert result.exit_code == 2
    assert flags[0] in result.stderr


def test_an_absent_broker_is_a_one_line_error(vacant_address):
    result = invoke("--connect", vacant_address, "--timeout", "0")
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert vacant_address in result.stderr
