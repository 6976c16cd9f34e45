"""A client that an exception ends says so as it leaves, and still flushes."""

import contextlib
import multiprocessing
import subprocess
import sys

import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, numbered, until
from tests.monitor.helpers import diagnosed
from tests.peer import Peer

PREAMBLE = """
import atexit, multiprocessing, sys, threading, time
import numpy as np, tensorbroker as tb

def work():
    client = tb.connect(sys.argv[1], namespace=sys.argv[2])
    client.replay("t", capacity=8).insert(np.zeros(3))
    return client

def fail():
    client = work()
    1 / 0

def fail_beside_a_thread():
    client = work()
    threading.Thread(target=lambda: (time.sleep(0.2), client)).start()
    1 / 0

def fail_as_under_torch():
    try:
        fail()
    except Exception:
        sys.exit(1)

def leave():
    client = work()
    sys.exit(3)

def child(method, target):
    process = multiprocessing.get_context(method).Process(target=target)
    process.start()
    process.join()

if __name__ == "__main__":
"""
METHODS = multiprocessing.get_all_start_methods()
CRASHED, CLOSED = ("crashed", "ZeroDivisionError"), ("closed", None)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.system)


def departure(client, namespace):
    (gone,) = until(lambda: client.stats(namespace=namespace)["departed"])
    return gone["reason"], gone["error"]


@pytest.mark.parametrize(
    ("main", "expected"),
    [
        ("fail()", CRASHED),
        *(slow(f"child({method!r}, fail)", CRASHED) for method in METHODS),
        slow(f"child({METHODS[0]!r}, fail_beside_a_thread)", CRASHED),
        slow(f"child({METHODS[0]!r}, fail_as_under_torch)", CRASHED),
        slow("client = work(); atexit.register(client.close); 1 / 0", CRASHED),
        slow(f"child({METHODS[0]!r}, leave)", CLOSED),
        slow(f"try: 1 / 0\n    except Exception: child({METHODS[0]!r}, work)", CLOSED),
        slow("client = work(); raise KeyboardInterrupt", CLOSED),
        slow("client = work(); import code; code.InteractiveInterpreter().runsource('1 / 0')", CLOSED),
    ],
)
def test_how_a_process_ends(client, shared_broker, namespace, tmp_path, main, expected):
    (script := tmp_path / "script.py").write_text(f"{PREAMBLE}    {main}\n")
    subprocess.run([sys.executable, script, shared_broker.address, namespace], timeout=PATIENCE, check=False)
    assert departure(client, namespace) == expected
    assert len(client.replay("t")) == 3


@pytest.mark.parametrize(
    ("error", "expected"),
    [(ZeroDivisionError, CRASHED), (tb.Finished, CLOSED), (KeyboardInterrupt, CLOSED), (SystemExit, CLOSED)],
)
def test_how_a_with_block_ends(connect, client, namespace, error, expected):
    with contextlib.suppress(error), connect(name="actor") as actor:
        actor.replay("t", capacity=8).insert(numbered(0, 3))
        raise error
    assert departure(client, namespace) == expected
    assert len(client.replay("t")) == 3
    if expected == CRASHED:
        diagnosed(client, namespace, "client_lost", "It crashed with 'ZeroDivisionError'")


@pytest.mark.parametrize(("error", "expected"), [("E" * 5000, ("crashed", "E" * 100)), (7, CLOSED)], ids=["long", "7"])
def test_a_strange_goodbye_is_still_one(client, shared_broker, namespace, error, expected):
    with Peer(shared_broker.address, namespace) as peer:
        peer.greet()
        peer.post("store.len", name="default")
        peer.send({"op": "bye", "error": error})
        assert departure(client, namespace) == expected
