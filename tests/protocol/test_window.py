"""The window, against a broker that answers in any order."""

import random

import pytest

import tensorbroker as tb
from tensorbroker._limits import Limits
from tensorbroker.protocol.call import CHORE, PREFETCH, WAITED, WRITE, Call
from tests.protocol.test_client_session import Wire

LIMIT = 16


@pytest.mark.parametrize("seed", range(20))
def test_the_limit_and_the_order_hold_and_every_call_is_sent(seed):
    rng, wire = random.Random(seed), Wire()
    session = wire.session
    session.limits = Limits(parked_requests=LIMIT)
    session.resume(False, 0)
    calls, out, sent = {}, set(), set()

    def observe():
        for message in wire.take():
            call = calls[message.id]
            assert message.id not in sent
            sent.add(message.id)
            out.add(message.id)
            assert call.lane is WAITED or len(out) <= LIMIT
            passed = [
                other for other in calls.values() if other.id < call.id and other.id not in sent and not other.done
            ]
            writes = [other for other in passed if other.lane is WRITE and other.header == call.header]
            assert call.lane is not WRITE or not writes, "one table's writes went out of order"

    def answer():
        out.remove(chosen := rng.choice(sorted(out)))
        wire.reply(calls[chosen])

    for _ in range(400):
        chance, held = rng.random(), [call for call in calls.values() if call.id not in sent and not call.done]
        if chance < 0.55:
            call = Call(
                {"op": "replay.len", "name": rng.choice("abc")}, lane=rng.choice([CHORE, WRITE, PREFETCH, WAITED])
            )
            session.submit(call, 0)
            calls[call.id] = call
        elif chance < 0.62 and held:
            session.expedite(rng.choice(held), 0)
        elif chance < 0.65 and held:
            session.abandon(rng.choice(held), tb.Error("cancelled"))
            session.send_held(0)
        elif out:
            answer()
        observe()
    while out:
        answer()
        observe()
    assert all(call.done for call in calls.values())
    assert (session.calls, session.window.held) == ({}, 0)
