"""A request's states, and the table of transitions between them."""

import pytest

from tensorbroker.protocol.server_session import TRANSITIONS, RequestEvent, RequestState
from tests.core.harness import Harness


def test_every_open_state_can_be_reached_and_can_close():
    reached = {state for events in TRANSITIONS.values() for state in events.values()}
    assert reached == set(TRANSITIONS) == set(RequestState)
    for state in reached - {RequestState.CLOSED}:
        assert TRANSITIONS[state][RequestEvent.CLOSE] is RequestState.CLOSED


@pytest.mark.parametrize("event", RequestEvent)
def test_an_answered_request_takes_no_event(event):
    request = Harness(capacity=1).insert(1)
    with pytest.raises(RuntimeError, match=f"is closed cannot take the event {event}"):
        request.advance(event)
    assert request.state is RequestState.CLOSED


def test_a_read_is_dormant_from_the_removal_of_its_table_until_the_name_is_used_again():
    harness = Harness(capacity=1)
    read = harness.request_sample()
    assert read.state is RequestState.PENDING
    harness.submit("replay.delete")
    assert (read.state, harness.context.resources) == (RequestState.DORMANT, 0)
    harness.submit("replay.len", settings=None)
    assert (read.state, harness.context.resources) == (RequestState.PENDING, 1)
    harness.engine.interrupt(harness.session, harness.now)
    assert read.state is RequestState.CLOSED
