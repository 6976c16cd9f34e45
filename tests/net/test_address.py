"""Addresses as people write them."""

import pytest

import tensorbroker as tb
from tensorbroker.net.address import Address


@pytest.mark.parametrize(
    ("text", "url"),
    [
        ("tcp://learner.example:5555", "tcp://learner.example:5555"),
        (" gpu-node_1:80\n", "tcp://gpu-node_1:80"),
        ("localhost:1", "tcp://127.0.0.1:1"),
        ("tcp://*:*", "tcp://0.0.0.0:0"),
        ("[::1]:65535", "tcp://[::1]:65535"),
    ],
)
def test_an_address_has_one_form(text, url):
    assert Address.parse(text).url() == url


@pytest.mark.parametrize("text", ["", "host", ":5555", "host:65536", "host:-1", "http://host:1", "::1:5", "a:1;b:2", 5])
def test_anything_else_is_refused_with_the_form(text):
    with pytest.raises(tb.Invalid, match="host:port"):
        Address.parse(text)


@pytest.mark.parametrize(("bound", "host"), [("*:1", "127.0.0.1"), ("[::]:1", "::1"), ("192.0.2.1:1", "192.0.2.1")])
def test_a_wildcard_is_reached_over_loopback(bound, host):
    assert Address.parse(bound).reachable().host == host
