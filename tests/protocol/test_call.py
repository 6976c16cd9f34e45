"""The life of a call, as its table of transitions gives it."""

import itertools

import pytest

import tensorbroker as tb
from tensorbroker.protocol.call import ABANDON, DISCARDED, FINISH, SEND, SUBMIT, TRANSITIONS, Call, CallEvent


def test_whatever_follows_a_call_has_one_outcome_and_tells_of_it_once():
    for events in itertools.product(CallEvent, repeat=5):
        call, told, first = Call({}), [], None
        call.on_done = told.append
        for event in (event for event in events if event in TRANSITIONS[call.state]):
            if event in (FINISH, ABANDON):
                call.finish(error := tb.Error(), event)
                first = first or error
            else:
                call.advance(event)
            assert (call.error, call.done, len(told)) == (first, bool(first), bool(first))


def test_a_call_that_was_abandoned_before_it_went_is_never_sent():
    call = Call({})
    call.advance(SUBMIT)
    call.finish(tb.Error(), ABANDON)
    assert call.state is DISCARDED
    with pytest.raises(KeyError):
        call.advance(SEND)
