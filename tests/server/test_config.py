"""A broker's options. Nothing here binds a socket."""

import pytest

import tensorbroker as tb
from tensorbroker.server.config import configure


def test_the_defaults_are_on_loopback():
    config = configure()
    assert (config.bind, config.pub.host, config.http) == (("127.0.0.1", 5555), "127.0.0.1", ("127.0.0.1", 5557))


@pytest.mark.parametrize("option", ["bind", "pub", "http"])
@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]", "192.0.2.1", "127.0.0.1.example"])
def test_any_other_address_needs_insecure(option, host):
    with pytest.raises(tb.Invalid, match=f"--{option} .*--insecure"):
        configure(**{option: f"{host}:7"})
    assert getattr(configure(**{option: f"{host}:7"}, insecure=True), option).port == 7


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "[::1]"])
def test_every_form_of_loopback_is_allowed(host):
    assert configure(bind=f"{host}:7").bind.port == 7


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("8GB", 8 * 10**9),
        ("512MiB", 512 << 20),
        ("1.5 gb", 1_500_000_000),
        ("2k", 2000),
        (1234, 1234),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes_take_units(given, size):
    assert configure(max_memory=given).max_memory == size


@pytest.mark.parametrize(("given", "seconds"), [("250ms", 0.25), ("30s", 30), ("2m", 120), (0.5, 0.5)])
def test_times_take_units(given, seconds):
    assert configure(lease=given).lease == seconds


@pytest.mark.parametrize("option", ["max_memory", "lease"])
@pytest.mark.parametrize("given", ["", "0", -1, "5 parsecs", "inf", float("nan"), True], ids=repr)
def test_a_senseless_amount_is_refused_by_name(option, given):
    with pytest.raises(tb.Invalid, match=option):
        configure(**{option: given})
