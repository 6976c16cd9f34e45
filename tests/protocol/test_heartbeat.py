"""When a client pings, and when it gives a socket up."""

import math

import pytest

from tensorbroker.protocol.heartbeat import Pulse


@pytest.fixture
def pulse():
    pulse = Pulse(patience=4, now=0)
    pulse.lease = 30
    pulse.heard(0)
    return pulse


def test_an_idle_client_pings_only_to_renew_its_lease(pulse):
    pulse.sent(100)
    assert 104 < pulse.next_ping(waiting=False) <= 115


def test_a_waiting_client_pings_well_within_its_patience(pulse):
    pulse.sent(100)
    pulse.expect(100)
    assert 100 < pulse.next_ping(waiting=True) <= 102


def test_silence_counts_from_the_first_unanswered_question(pulse):
    assert pulse.silence(1000) == 0
    pulse.ask(1000)
    pulse.ask(1002)
    assert (pulse.silence(1003), pulse.next_ping(waiting=True)) == (3, math.inf)
    pulse.heard(1004)
    assert pulse.silence(1005) == 0


def test_each_socket_is_given_a_lease_to_answer(pulse):
    assert not pulse.is_dead(1000)
    pulse.ask(1000)
    assert (pulse.is_dead(1029), pulse.is_dead(1031)) == (False, True)
    pulse.ask(1031)
    assert not pulse.is_dead(1032)
