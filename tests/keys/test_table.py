"""Every operation and every command against each kind of key. docs/security.md has the same table.

A new operation or command fails here until it has a row in both. Every cell is tried on a real broker.
"""

import re
from pathlib import Path
from typing import NamedTuple

import click
import msgpack
import numpy as np
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tensorbroker.protocol.operations import KINDS, OPERATIONS, Operation
from tensorbroker.protocol.rights import Key, Rights
from tensorbroker.protocol.server_session import Request, Session
from tensorbroker.server.permissions import require_permitted
from tests.core.harness import ITEM
from tests.peer import NONE


class Row(NamedTuple):
    """The fields are the keys of `SCOPES`. "own" means that it is served, with only what the key's patterns match."""

    full: str
    ours: str
    theirs: str
    reader: str


CHANGES = Row("yes", "yes", "no", "no")
READS = Row("yes", "yes", "no", "yes")
LISTS = Row("yes", "own", "own", "yes")
ANYONE = Row("yes", "yes", "yes", "yes")
TAKES_NO_KEY = Row("-", "-", "-", "-")

_ROW = {"values": [[b"", 8, None]], "frames": [bytes(8)]}
_ID_AND_ROW = {"values": [[b"", 72, None]], "frames": [bytes(72)]}

REQUESTS = {
    "broker.stats": (LISTS, {}),
    "broker.survey": (LISTS, {}),
    "broker.backup": (LISTS, {"part": 0}),
    "broker.explain": (ANYONE, {"request": 1}),
    "broker.peek": (READS, {"namespace": ..., "kind": "queue", "resource": "it", "start": 0, "count": 1}),
    "broker.lease": (CHANGES, {"size": 1 << 20}),
    "namespace.finish": (CHANGES, {}),
    "namespace.reset": (CHANGES, {}),
    **{f"{kind}.open": (READS, {}) for kind in KINDS},
    **{f"{kind}.delete": (CHANGES, {}) for kind in KINDS},
    **{f"{kind}.len": (READS, {}) for kind in ("replay", "queue", "store")},
    "replay.discard": (CHANGES, {}),
    "replay.insert": (CHANGES, {"count": 1, "schema": ITEM, **_ROW}),
    "replay.update": (CHANGES, {"count": 1, **_ID_AND_ROW}),
    "replay.assign": (CHANGES, {"count": 1, "schema": ITEM, "fields": [0], **_ID_AND_ROW}),
    "replay.scan": (READS, {"start": 0, "count": 1, "size": 1000}),
    "replay.sample": (READS, {"count": 1, "beta": 0.4}),
    "replay.weigh": (READS, {}),
    "replay.draw": (READS, {"name": "shard", "settings": msgpack.packb({"shard": [0, 2]}), "count": 0, "charge": 0}),
    "queue.put": (CHANGES, {"values": [NONE]}),
    "queue.get": (CHANGES, {"count": 1}),
    "queue.settle": (CHANGES, {"leave": True}),
    "queue.finish": (CHANGES, {}),
    "store.set": (CHANGES, {"keys": ["k"], "values": [NONE]}),
    "store.add": (CHANGES, {"key": "k", "amount": 1}),
    "store.remove": (CHANGES, {"key": "k"}),
    "store.share": (CHANGES, {"key": "live", "values": [NONE]}),
    "store.get": (READS, {"keys": ["k"]}),
    "store.keys": (READS, {}),
    "store.list": (READS, {"entries": True}),
    "weights.claim": (CHANGES, {"size": 1}),
    "weights.publish": (CHANGES, {"values": [NONE, NONE]}),
    "weights.fetch": (READS, {"min_version": 1}),
}
"""Each operation's row, and a sound request to what `_fill` makes. `...` stands for the namespace."""

COMMANDS = {
    "stats": (LISTS, ["--json"]),
    "inspect": (LISTS, ["--json", "--items", "0"]),
    "namespaces": (LISTS, ["--json"]),
    "backup": (LISTS, None),
    "delete": (CHANGES, ["--namespace", ...]),
    "bench": (CHANGES, ["--seconds", "0.1", "--connections", "1", "--rate", "100", "--capacity", "100"]),
    "actor": (CHANGES, None),
    "learner": (CHANGES, None),
    **dict.fromkeys(["serve", "stop", "keygen", "train"], (TAKES_NO_KEY, None)),
}
"""Each command's row, and its flags, in which `...` stands for the namespace. test_workers.py runs the two roles."""

_SLOW_COMMANDS = {"bench"}


def test_every_operation_and_command_has_a_row():
    assert set(REQUESTS) == set(OPERATIONS)
    assert set(COMMANDS) == set(main.list_commands(click.Context(main)))


def test_the_docs_have_the_same_table():
    text = (Path(__file__).parents[2] / "docs/security.md").read_text("utf-8")
    section = text.partition("## What each key may do")[2].partition("\n## ")[0]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in section.splitlines() if line.startswith("| `")]
    documented = [(name, Row(*cells)) for names, *cells in rows for name in re.findall(r"`([^`]+)`", names)]
    assert sorted(documented) == sorted((name, row) for name, (row, _) in (REQUESTS | COMMANDS).items())


@pytest.mark.parametrize("kind", ["store", "broker"])
@pytest.mark.parametrize("key", [Key("k", read_only=True), Key("k", ("other",))], ids=["read-only", "confined"])
def test_an_operation_that_declares_nothing_is_refused(kind, key):
    session = Session("id", 60, 0)
    session.namespace = "other" if kind == "broker" else "n"
    session.authorize(key, Rights((key,)))
    with pytest.raises(tb.Unauthorized):
        require_permitted(Request(session, 1, kind, "new", "", Operation(), {"op": f"{kind}.new"}))


def _fill(owner):
    owner.replay("it", capacity=4, alpha=1).insert(np.arange(2))
    owner.queue("it", capacity=4).put(0)
    owner.store("it")["k"] = 0
    owner.weights("it").publish(0)
    owner._connector.connection.call(
        {"op": "replay.open", "name": "shard", "settings": msgpack.packb({"capacity": 4, "shard": [0, 2]})}
    )


def _state(owner, namespace):
    """All that a namespace holds, and whatever of its figures a change would move."""
    held = owner.stats(namespace=namespace)["namespaces"][namespace]
    moved = "size", "inserts", "updates", "skipped_updates", "leased", "writes", "version", "finished", "fields"
    figures = {(kind, name): [*map(each.get, moved)] for kind in KINDS for name, each in held[kind].items()}
    return held["finished"], figures


@pytest.fixture(scope="module")
def _elsewhere(entrances):
    """Two more namespaces hold something: one that no pattern matches, and one of the key "theirs"."""
    for namespace in "nobodys", "theirs-1":
        with tb.connect(
            entrances("broker").address, key=entrances("broker").key("full"), namespace=namespace
        ) as client:
            client.store()["k"] = 0


def _outcome(key, shown, namespace):
    """The cell for a reply that names these namespaces."""
    seen = [name in shown for name in (namespace, "theirs-1", "nobodys")]
    return "yes" if all(seen) else "own" if seen == [key == "ours", key == "theirs", False] else seen


def _names(text):
    return set(re.findall(r"[\w-]+", text))


def _cells(row, connect, direct, namespace, attempt):
    """Tries each key on a filled namespace. Only one that may write can change it, and gets a fresh one afterwards."""
    outcomes, owner = {}, connect(direct, "full")
    _fill(owner)
    before = _state(owner, namespace)
    for key in "theirs", "reader", "ours", "full":
        outcomes[key] = attempt(key)
        if key in ("theirs", "reader"):
            assert _state(owner, namespace) == before, key
        elif row.reader == "no":
            owner.reset()
            if key == "ours":
                _fill(owner)
    return Row(**outcomes)


@pytest.mark.usefixtures("_elsewhere")
@pytest.mark.parametrize("op", OPERATIONS)
def test_each_key_may_use_the_operations_that_its_column_says(connect, direct, entrance, namespace, op):
    row, fields = REQUESTS[op]
    fields = {"name": "it", **{name: namespace if value is ... else value for name, value in fields.items()}}
    frames = fields.pop("frames", ())

    def attempt(key):
        with entrance.peer(key, namespace) as peer:
            request_id = peer.post(op, *frames, **fields)
            reply = next(message for message in iter(peer.receive, None) if message.get("id") == request_id)
            while op == "broker.backup" and not reply.get("last"):  # Each resource's first part names its namespace.
                request_id, shown = peer.post(op, part=reply.setdefault("asked", 0) + 1), reply
                part = next(each for each in iter(peer.receive, None) if each.get("id") == request_id)
                peer.send({"op": "note", "confirm": [request_id]})
                reply = {**part, "asked": shown["asked"] + 1, "shown": f"{shown.get('shown')} {part.get('begin')}"}
            peer.send({"op": "bye"})
            next(message for message in iter(peer.receive, None) if message.get("op") == "bye")
        if reply.get("error") == "Unauthorized":
            assert f"key '{key}' is {'read-only' if key == 'reader' else 'only for'}" in reply["message"]
            return "no"
        assert "error" not in reply or "not in the broker's memory" in reply["message"]  # Only a segment is shared.
        return _outcome(key, _names(str(reply)), namespace) if row is LISTS else "yes"

    assert _cells(row, connect, direct, namespace, attempt) == row


@pytest.mark.usefixtures("_elsewhere")
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(command, marks=[pytest.mark.system] * (command in _SLOW_COMMANDS))
        for command, (_, flags) in COMMANDS.items()
        if flags is not None
    ],
)
def test_each_key_may_use_the_commands_that_its_column_says(connect, direct, namespace, command):
    row, flags = COMMANDS[command]

    def attempt(key):
        given = [namespace if flag is ... else flag for flag in flags]
        result = CliRunner().invoke(main, [command, *given, "--connect", direct.address, "--key", str(direct.key(key))])
        if result.exit_code:
            assert (result.exit_code, f"key '{key}' is" in result.output) == (1, True), result.output
            return "no"
        return _outcome(key, _names(result.output), namespace) if row is LISTS else "yes"

    assert _cells(row, connect, direct, namespace, attempt) == row


@pytest.mark.system
@pytest.mark.usefixtures("_elsewhere")
def test_a_backup_has_only_the_namespaces_of_its_key(connect, direct, entrance, namespace, tmp_path):
    def attempt(key):
        flags = "--connect", entrance.address, "--key", str(entrance.key(key))
        result = CliRunner().invoke(main, ["backup", str(tmp_path / key), *flags])
        assert result.exit_code == 0, result.output
        data = b" ".join(file.read_bytes() for file in (tmp_path / key).rglob("*.log"))
        return _outcome(key, _names(data.decode("ascii", "replace")), namespace)

    assert _cells(LISTS, connect, direct, namespace, attempt) == COMMANDS["backup"][0]


@pytest.mark.parametrize("command", [command for command, (row, _) in COMMANDS.items() if row is TAKES_NO_KEY])
def test_the_other_commands_take_no_clients_key(command):
    found = main.get_command(click.Context(main), command)
    parameters = [each for part in (found, *getattr(found, "commands", {}).values()) for each in part.params]
    assert parameters and not [each for each in parameters if {"--key", "--connect"} & set(each.opts)]
