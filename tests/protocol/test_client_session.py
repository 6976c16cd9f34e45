"""The client's end of the protocol, against a broker that the test plays."""

from types import SimpleNamespace

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker._limits import CHUNK, Limits
from tensorbroker.protocol.call import Call
from tensorbroker.protocol.client_session import ClientSession
from tensorbroker.wire import codec, header

READ, WRITE = "replay.sample", "weights.publish"


class Wire:
    def __init__(self):
        self._sent = []
        no_segments = SimpleNamespace(is_borrowed=lambda value: False, take_releases=dict)
        self.session = ClientSession(lambda head, frames: self._sent.append((header.unpack(head), frames)), no_segments)
        self.session.resume(False, 0)

    def submit(self, op, size=None, deadline=None):
        values = [] if size is None else [codec.Flat(np.zeros(size, np.uint8), Limits()).snapshot()]
        self.session.submit(call := Call({"op": op}, values, deadline), 0)
        return call

    def reply(self, call, **fields):
        self.session.receive({"id": call.id, **fields}, [], 0)

    def take(self):
        """The headers sent since the last look, each with the size of its frames."""
        sent, self._sent = self._sent, []
        return [SimpleNamespace(**head, size=sum(map(len, frames))) for head, frames in sent]


@pytest.fixture
def wire():
    return Wire()


def test_replies_find_their_calls_in_any_order_and_are_confirmed_once(wire):
    first, second = wire.submit(READ), wire.submit(READ)
    wire.reply(second, error="Finished", message="over")
    assert (first.done, repr(second.error)) == (False, "Finished('over')")
    wire.reply(first, answer=1)
    wire.reply(first, answer=2)
    assert first.result["answer"] == 1
    wire.submit(READ)
    wire.submit(READ)
    assert [message.confirm for message in wire.take()] == [[], [], [second.id, first.id], []]


def test_an_error_from_a_newer_broker_is_a_plain_error(wire):
    wire.reply(call := wire.submit(READ), error="Novel", message="why")
    assert (type(call.error), str(call.error)) == (tb.Error, "why")


def test_open_calls_are_sent_again_in_order_with_their_ids_and_the_time_that_is_left(wire):
    first, answered = wire.submit(WRITE, 2000, deadline=10), wire.submit(WRITE)
    wire.reply(answered)
    wire.session.online = False
    wire.take()
    last = wire.submit(READ, deadline=3)
    assert wire.take() == []
    wire.session.resume(False, 4)
    assert [(sent.id, sent.timeout, sent.size) for sent in wire.take()] == [(first.id, 6, 2000), (last.id, 0, 0)]


def test_a_broker_that_has_forgotten_us_gets_no_write_twice(wire):
    write, read = wire.submit(WRITE), wire.submit(READ)
    wire.session.online = False
    unsent = wire.submit(WRITE)
    wire.take()
    wire.session.resume(True, 0)
    assert isinstance(write.error, tb.Unavailable)
    assert [sent.id for sent in wire.take()] == [read.id, unsent.id]


@pytest.mark.parametrize(
    ("op", "online", "error"), [(WRITE, True, tb.Unavailable), (WRITE, False, tb.Timeout), (READ, True, tb.Timeout)]
)
def test_a_timeout_is_claimed_only_when_nothing_can_have_been_applied(wire, op, online, error):
    wire.session.online = online
    wire.session.give_up(call := wire.submit(op), "silence")
    assert type(call.error) is error
    wire.take()
    wire.session.resume(False, 0)
    assert [sent.op for sent in wire.take()] == ["cancel"] * online


def test_a_reply_that_crosses_a_cancel_is_handed_back(wire):
    call, orphans = wire.submit(READ), []
    call.on_orphan = orphans.append
    wire.session.abandon(call, tb.Error("cancelled"))
    wire.reply(call, answer=1)
    assert (orphans, wire.session.calls) == ([call], {})


def test_a_large_value_is_sent_only_as_fast_as_it_is_pulled(wire):
    call = wire.submit(WRITE, 2 * CHUNK + 5)
    assert [(sent.deferred, sent.size) for sent in wire.take()] == [(True, 0)]
    wire.reply(call, op="pull", start=0, stop=2)
    assert [sent.size for sent in wire.take()] == [CHUNK, CHUNK]
    wire.reply(call, op="pull", start=2, stop=4)
    assert [sent.size for sent in wire.take()] == [5]
    wire.reply(call, op="pull", start=0, stop=4)  # a crowded broker dropped them
    assert [sent.size for sent in wire.take()] == [CHUNK, CHUNK, 5]


def test_a_header_above_the_brokers_limit_fails_its_call_and_is_never_sent(wire):
    wire.session.limits = Limits(header_bytes=100)
    wire.session.submit(call := Call({"op": READ, "name": "x" * 100}), 0)
    assert isinstance(call.error, tb.LimitExceeded)
    assert READ not in [sent.op for sent in wire.take()]


def test_a_write_is_not_sent_again_once_a_pause_may_have_outlasted_its_receipt(wire):
    lapsed, recent = wire.submit(WRITE), wire.submit(WRITE)
    lapsed.paused, recent.paused = 101, 99
    wire.take()
    wire.session.resume(False, 0, longest_pause=100)
    assert isinstance(lapsed.error, tb.Unavailable)
    assert [sent.id for sent in wire.take()] == [recent.id]


@pytest.mark.parametrize(
    "reply", [{"values": [[b"\xc1", 0, None]]}, {"values": 7}, {"values": [[b"", -1, None]]}, {"error": "Invalid"}]
)
def test_a_reply_that_cannot_be_read_fails_its_call_and_no_other(wire, reply):
    call, other = wire.submit(READ), wire.submit(READ)
    wire.reply(call, **reply)
    assert "the reply could not be read" in str(call.error)
    assert list(wire.session.calls.values()) == [other]
