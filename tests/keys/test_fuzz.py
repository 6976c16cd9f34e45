"""The fuzzer's requests, with a read-only client among the writers. Its hellos, and their keys, are damaged too."""

import random
from collections import Counter

import pytest

from tensorbroker.protocol.operations import OPERATIONS
from tests.fuzz import requests
from tests.fuzz.actor import Actor
from tests.fuzz.tape import Tape


class Target(requests.Target):
    def __init__(self):
        self.read = Counter()
        super().__init__(None)

    def _begin(self):
        super()._begin()
        reader = Actor("r", "shared", self._world)
        reader._hello["keys"] = [["reader", ["sh*"], True]]
        self._actors += reader, reader
        writer = self._actors[0]
        self._world.tell(writer.route, writer.hello())
        self._send(writer, "replay.insert", Tape(b""))  # The reader then has a table that it may sample.

    def _send(self, actor, move, tape):
        sender, before, served = self._world.sessions.connected.get(actor.route), self._before, self.served[move]
        super()._send(actor, move, tape)
        if sender and not sender.may_write and move in OPERATIONS:
            assert _noticeable(before) == _noticeable(self._before), f"a read-only key's {move} changed something"
            self.read[move] += self.served[move] - served


def _noticeable(fingerprints):
    """A table without a limiter only counts its samples."""
    return {
        each: mark[:2] + mark[3:] if mark and each.kind == "replay" and each.limiter.slack is None else mark
        for each, mark in fingerprints.items()
    }


@pytest.mark.system
def test_no_request_of_a_read_only_key_changes_anything():
    target, generator = Target(), random.Random(0)
    for _ in range(15_000):
        target.feed(generator.randbytes(32))
    target.close()
    assert all(target.read[op] for op in ("replay.sample", "replay.scan", "store.get", "weights.fetch"))
