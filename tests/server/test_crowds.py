"""The loop naps only for many clients that speak seldom and wait for nothing."""

import pytest

from tensorbroker.config.options import configure
from tensorbroker.wire import header as headers
from tests.fuzz.world import World
from tests.peer import layout

HELLO = {"op": "hello", "attempt": 1, "namespace": "n", "name": "a", "host": "h", "pid": 1, "patience": 60, "open": []}


def after_rounds(clients, pause, message):
    """A world in which each of some clients has sent a message 40 times, with a pause between the rounds."""
    world, routes = World(configure()), [b"%d" % number for number in range(clients)]
    for route in routes:
        world.tell(route, {**HELLO, "client": route.decode()})
    for request_id in range(1, 41):
        world.wait(pause)
        for route in routes:
            (reply,) = world.tell(route, *message(request_id)) or [{}]
            assert "error" not in reply
    return world


def ping(_):
    return ({"op": "ping"},)


def insert(request_id):
    table = {"name": "t", "settings": headers.dumps({"capacity": 8}), "schema": layout("<f8", 8)}
    values = {"count": 1, "values": [[b"", 64, None]], "confirm": [request_id - 1]}
    return {"op": "replay.insert", "id": request_id, **table, **values}, [bytes(64)]


def question(request_id):
    return ({"op": "store.len", "id": request_id, "name": "s", "confirm": [request_id - 1]},)


@pytest.mark.parametrize(
    ("clients", "pause", "message", "naps"),
    [
        (32, 0.2, insert, True),
        (32, 0.2, ping, True),
        (1, 0.2, insert, False),
        (32, 0.01, insert, False),
        (32, 0.2, question, False),
    ],
)
def test_who_is_a_slow_crowd(clients, pause, message, naps):
    assert after_rounds(clients, pause, message).sessions.is_slow_crowd() is naps
