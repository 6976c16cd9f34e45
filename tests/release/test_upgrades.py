"""What a peer of an earlier revision lacks is refused, with the advice to upgrade that peer.

The tests date some of the first revision's features later, so that they need no real addition.
"""

import json

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.protocol import revisions
from tests.helpers import PATIENCE, contents, numbered, start_script
from tests.release.routes import Route

pytestmark = pytest.mark.system

LATER = revisions.REVISION + 1
ADDITIONS = {"store.len": LATER, "queue.put version": LATER, "replay alpha": LATER}

LATER_SERVER = f"""
    import sys
    from tensorbroker.cli import main
    from tensorbroker.protocol import revisions

    revisions.REVISION = {LATER}
    revisions.ADDED |= {ADDITIONS} | {{"queue max_lag": {LATER}}}
    main(["serve", "--bind", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0", "--log-level", "error", *sys.argv[1:]])
"""

WIRE_NAMES = """
    import json
    from tensorbroker.protocol.operations import OPERATIONS
    from tensorbroker.protocol.settings import _KNOWN

    fields = [f"{op} {field}" for op, operation in OPERATIONS.items() for field in operation.fields]
    print(json.dumps([*OPERATIONS, *fields, *(f"{kind} {name}" for kind in _KNOWN for name in _KNOWN[kind])]))
"""


@pytest.fixture(autouse=True)
def _later_client(monkeypatch):
    monkeypatch.setattr(revisions, "REVISION", LATER)
    monkeypatch.setattr(revisions, "ADDED", revisions.ADDED | ADDITIONS)


@pytest.fixture(scope="module")
def later(network):
    """`later(*flags)` starts a broker or a relay of the later revision, and returns its address."""

    def later(*flags):
        process = network.enter_context(start_script(LATER_SERVER, *flags, stderr=None))
        return process.stdout.readline().split(" on ")[1].split(",")[0]

    return later


@pytest.fixture(scope="module")
def later_broker(later):
    return later()


@pytest.fixture(params=["broker", "broker-behind-relay", "relay", "first-relay", "second-relay"])
def outdated(request, network, release, later, later_broker):
    """The result is an address, and the one peer on the way from there that is of the release."""

    def released_relay(upstream):
        return network.enter_context(release.serve("--upstream", upstream)).address

    match request.param:
        case "broker":
            return network.server(Route("released")).address, "broker"
        case "broker-behind-relay":
            return later("--upstream", network.server(Route("released")).address), "broker"
        case "relay":
            return released_relay(later_broker), "relay"
        case "first-relay":
            return released_relay(later("--upstream", later_broker)), "relay"
    return later("--upstream", released_relay(later_broker)), "relay"


def test_a_call_an_option_and_a_setting_name_the_peer_to_upgrade(connect, outdated):
    address, peer = outdated
    client = connect(address)
    queue, store = client.queue("q", capacity=4), client.store()
    with pytest.raises(tb.Invalid, match=f"the {peer} is too old for store.len; upgrade"):
        len(store)
    with pytest.raises(tb.Invalid, match=f"the {peer} is too old for queue.put version; upgrade"):
        queue.put("refused", version=3)
    with pytest.raises(tb.Invalid, match=f"the {peer} is too old for replay alpha; upgrade"):
        client.replay("t", capacity=4, alpha=0.6).insert(numbered(0, 1))

    queue.put("accepted")
    assert (len(queue), queue.pop(timeout=PATIENCE)) == (1, "accepted")
    assert client.stats(namespace=client._connector.options.namespace)["namespaces"].popitem()[1]["replay"] == {}


def test_peers_of_the_same_revision_refuse_nothing(connect, later, later_broker):
    client = connect(later("--upstream", later_broker))
    client.queue("q", capacity=4).put(1, version=3)
    table = client.replay("t", capacity=4, alpha=0.6)
    table.insert(numbered(0, 2))
    assert (len(client.store()), contents(table)) == (0, [0, 1])


def test_a_released_client_is_kept_from_what_it_cannot_read(connect, release, later_broker, namespace):
    client = connect(later_broker)
    table = client.replay("new", capacity=4, alpha=0.6)
    table.insert(numbered(0, 2))
    client.queue("new", capacity=4, weights="w", max_lag=1).put("new")
    client.queue("old", capacity=4).put("old")
    script = """
        import sys
        import tensorbroker as tb

        with tb.connect(sys.argv[1], namespace=sys.argv[2]) as client:
            for call in lambda: client.replay("new").sample(1), client.queue("new").pop, client.queue("old").pop:
                try:
                    print(call())
                except tb.Invalid as error:
                    print(error)
    """
    advice = "has settings that this client is too old for; upgrade its tensorbroker"
    printed = release.run_script(script, later_broker, namespace).stdout.splitlines()
    assert printed == [f"replay 'new' {advice}", f"queue 'new' {advice}", "old"]
    assert (contents(table), len(client.queue("new"))) == ([0, 1], 1)


def test_all_that_a_release_lacks_has_a_revision(release, current):
    released, today = (set(json.loads(each.run_script(WIRE_NAMES).stdout)) for each in (release, current))
    dated = revisions.ADDED.keys() - ADDITIONS.keys() | revisions.HINTS
    assert "queue.put version" in released
    assert {name for name in today - released if not {name, name.split()[0]} & dated} == set()


def test_an_outdated_peer_takes_background_puts_and_names_what_it_lacks(connect, outdated):
    address, peer = outdated
    queue = connect(address).queue("q", capacity=16)
    for number in range(8):
        queue.put({"n": number, "half": number / 2}, wait=False)
    with pytest.raises(tb.Invalid, match=f"the {peer} is too old for queue.finish; upgrade"):
        queue.finish()
    with pytest.raises(tb.Invalid, match=f"the {peer} is too old for queue.get max_wait; upgrade"):
        next(queue.batches(4, max_wait=0))
    with queue.batches(8) as batches:
        assert next(batches)["n"].tolist() == list(range(8))


def test_a_released_client_reads_items_that_are_kept_as_runs(connect, release, later_broker, namespace):
    queue = connect(later_broker).queue("q", capacity=16)
    for number in range(6):
        queue.put({"n": number, "half": number / 2, "obs": np.full(2, number), "env": "pong"}, wait=False)
    queue.finish()
    script = """
        import sys
        import tensorbroker as tb

        with tb.connect(sys.argv[1], namespace=sys.argv[2]) as client:
            for batch in client.queue("q").batches(4):
                print(batch["n"].tolist(), batch["half"].tolist(), batch["obs"][:, 1].tolist(), batch["env"][0])
    """
    printed = release.run_script(script, later_broker, namespace).stdout.splitlines()
    assert printed == ["[0, 1, 2, 3] [0.0, 0.5, 1.0, 1.5] [0, 1, 2, 3] pong", "[4, 5] [2.0, 2.5] [4, 5] pong"]


@pytest.mark.parametrize(
    "call",
    [
        lambda client: client.replay("steps", capacity=8, length=2).stream().add(0),
        lambda client: client.replay("text", capacity=8).insert(["a"]),
        lambda client: client.replay("t").scan(1),
        lambda client: client.replay("t").update(client.replay("t").sample(1).ids, {"n": np.ones(1, int)}),
    ],
    ids=["length", "text", "scan", "update"],
)
def test_an_outdated_peer_names_what_tables_have_gained(connect, outdated, call):
    address, peer = outdated
    client = connect(address)
    (replay := client.replay("t", capacity=8)).insert(numbered(0, 2), paced=False)
    with pytest.raises(tb.Invalid, match=f"the {peer} is too old for"):
        call(client)
        replay.flush()
    assert contents(replay) == [0, 1]


def test_a_released_client_is_kept_from_windows_and_text(connect, release, later_broker, namespace):
    client = connect(later_broker)
    client.replay("steps", capacity=8, length=1).stream().add(0)
    (text := client.replay("text", capacity=8)).insert(["a"])
    assert len(text) == 1
    script = """
        import sys
        import tensorbroker as tb

        with tb.connect(sys.argv[1], namespace=sys.argv[2]) as client:
            for name in "steps", "text":
                try:
                    client.replay(name).sample(1)
                except tb.Invalid as error:
                    print(error)
    """
    assert release.run_script(script, later_broker, namespace).stdout.count("this client is too old") == 2
