"""When a client pings, and when it gives a socket up."""

import math

import pytest

from tensorbroker.protocol.heartbeat import Heartbeat


@pytest.fixture
def heartbeat():
    heartbeat = Heartbeat(patience=4, now=0)
    heartbeat.lease = 30
    heartbeat.heard(0)
    return heartbeat


def test_an_idle_client_pings_only_to_renew_its_lease(heartbeat):
    heartbeat.sent(100)
    assert 104 < heartbeat.next_ping(waiting=False) <= 115


def test_a_waiting_client_pings_well_within_its_patience(heartbeat):
    heartbeat.sent(100)
    heartbeat.expect(100)
    assert 100 < heartbeat.next_ping(waiting=True) <= 102


def test_silence_counts_from_the_first_unanswered_question(heartbeat):
    assert heartbeat.silence(1000) == 0
    heartbeat.ask(1000)
    heartbeat.ask(1002)
    assert (heartbeat.silence(1003), heartbeat.next_ping(waiting=True)) == (3, math.inf)
    heartbeat.heard(1004)
    assert heartbeat.silence(1005) == 0


def test_each_socket_is_given_a_lease_to_answer(heartbeat):
    assert not heartbeat.is_dead(1000)
    heartbeat.ask(1000)
    assert (heartbeat.is_dead(1029), heartbeat.is_dead(1031)) == (False, True)
    heartbeat.ask(1031)
    assert not heartbeat.is_dead(1032)
