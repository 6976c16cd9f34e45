"""These programs provoke errors, and return the name of the public class of each."""

import numpy as np

import tensorbroker as tb
from tests.release.programs.helpers import WAIT


def _raised_by(call):
    try:
        call()
    except tb.Error as error:
        assert type(error) is getattr(tb, type(error).__name__)
        return type(error).__name__
    except KeyError:
        return "KeyError"
    return None


def prepare(client):
    client.queue("full", capacity=1).put("an item")
    client.store()["text"] = "not a number"


def provoke(client):
    """The broker decides each of these, from what `prepare` left."""
    calls = {
        "a put into a full queue": lambda: client.queue("full").put("another", timeout=0),
        "a conflicting setting": lambda: len(client.queue("full", capacity=2)),
        "an addition to text": lambda: client.store().add("text"),
        "a table beyond the memory": lambda: len(client.replay("vast", capacity=10**9, like=np.zeros(100_000))),
        "an absent key": lambda: client.store()["absent"],
    }
    return {name: _raised_by(call) for name, call in calls.items()}


def write(client):
    return _raised_by(lambda: client.store().set_many({"key": 1}, timeout=WAIT))
