"""`tensorbroker serve`."""

import re
import signal

import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker.cli import main
from tensorbroker.server import broker
from tests.helpers import PATIENCE, in_thread, posix_only, start_python, until_waiting

SERVE = "-m", "tensorbroker", "serve", "--http", "127.0.0.1:0"


@posix_only
@pytest.mark.parametrize("stop", ["SIGTERM", "SIGINT"])
def test_it_serves_until_a_signal_and_then_stops_cleanly(connect, stop):
    with start_python(*SERVE, "--bind", "tcp://127.0.0.1:0", "--max-memory", "1GB") as process:
        client = connect(re.search(r"tcp://127\.0\.0\.1:\d+", process.stdout.readline())[0])
        assert client.stats()["broker"]["max_memory"] == 10**9
        replay = client.replay("t", capacity=1)
        waiting = in_thread(replay.sample, 1)
        until_waiting(replay)
        process.send_signal(getattr(signal, stop))
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]
        assert process.returncode == 0
        client.close()
        assert isinstance(waiting.exception(PATIENCE), tb.Error)


def test_a_port_in_use_is_a_one_line_error(shared_broker):
    with start_python(*SERVE, "--bind", shared_broker.address) as process:
        output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output) == (1, "")
    assert re.fullmatch(f"Error: cannot listen on {shared_broker.address}: .+\n", errors)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--bind", "tcp://0.0.0.0:0"], "--insecure"),
        (["--bind", "nonsense"], "host:port"),
        (["--max-memory", "lots"], "8GB"),
        (["--lease", "0"], "30s"),
    ],
)
def test_a_bad_flag_is_a_one_line_error_before_anything_is_bound(monkeypatch, flags, words):
    monkeypatch.setattr(broker, "Server", lambda *_, **__: pytest.fail("the flag was accepted"))
    result = CliRunner().invoke(main, ["serve", *flags])
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert words in result.output
