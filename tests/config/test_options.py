"""A broker's options. Nothing here binds a socket."""

import pytest

import tensorbroker as tb
from tensorbroker.config.options import Declared, configure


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
        ("8 gib", 8 << 30),
        ("1.5G", 1_500_000_000),
        ("2_000_000", 2_000_000),
        (1234, 1234),
        (4e9, 4 * 10**9),
    ],
)
def test_sizes_take_units(given, size):
    assert configure(max_memory=given).max_memory == size


@pytest.mark.parametrize(
    ("given", "seconds"), [("250ms", 0.25), ("30s", 30), ("2m", 120), ("1 hour", 3600), (0.5, 0.5)]
)
def test_times_take_units(given, seconds):
    assert configure(lease=given).lease == seconds


@pytest.mark.parametrize("option", ["max_memory", "lease"])
@pytest.mark.parametrize("given", ["", "0", -1, "5 parsecs", "inf", float("nan"), True], ids=repr)
def test_a_senseless_amount_is_refused_by_name(option, given):
    with pytest.raises(tb.Invalid, match=option):
        configure(**{option: given})


@pytest.mark.parametrize("keys", [None, "keys"])
def test_http_for_other_hosts_needs_a_token_or_insecure_whatever_the_keys(keys):
    with pytest.raises(tb.Invalid, match=r"token.*--insecure"):
        configure(http="192.0.2.1:7", keys=keys)
    assert configure(http="192.0.2.1:7", keys=keys, http_token="t").http_token == "t"
    assert configure(http="192.0.2.1:7", keys=keys, insecure=True).http_token is None
    with pytest.raises(tb.Invalid, match="--bind"):
        configure(bind="192.0.2.1:7", http_token="t")


@pytest.mark.parametrize("token", ["", " \n", "s3cret word", "s3cret\nword", "s3creté"])
def test_a_token_that_no_header_could_carry_is_refused_and_never_shown(token):
    with pytest.raises(tb.Invalid, match="one word") as raised:
        configure(http_token=token)
    assert "s3cret" not in str(raised.value) + repr(configure(http_token="s3cret"))


def test_a_declared_name_that_no_client_could_use_is_refused():
    with pytest.raises(tb.Invalid, match="name_length"):
        configure(declared=[Declared("default", "queue", "q" * 2000, {"capacity": 1})])


def test_only_a_relay_takes_the_clients_key_from_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBROKER_KEY", str(tmp_path / "a.key"))
    assert configure().upstream_key is None
    relay = configure(upstream="head:5555")
    assert (relay.upstream, relay.upstream_key) == (("head", 5555), tmp_path / "a.key")
    assert configure(upstream="head:5555", upstream_key=tmp_path / "b.key").upstream_key == tmp_path / "b.key"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data_dir": "d"}, "--data-dir exclude"),
        ({"declared": [Declared("default", "queue", "q", {"capacity": 1})]}, "no tables or queues"),
        ({"upstream": "localhost:5555"}, "own address"),
        ({"upstream": "head:0"}, "needs the port"),
        ({"upstream": None, "upstream_key": "k"}, "needs --upstream"),
    ],
)
def test_a_relay_that_could_not_work_is_refused(options, words):
    with pytest.raises(tb.Invalid, match=words):
        configure(**{"upstream": "head:5555", **options})
