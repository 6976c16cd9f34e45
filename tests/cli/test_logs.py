"""The broker's log, and what it tells systemd."""

import datetime
import json
import logging
import signal
import socket
import sys
import threading
import uuid

import pytest

import tensorbroker as tb
from tensorbroker.cli.logs import logging_to
from tests.helpers import PATIENCE, posix_only, start_python

NASTY = 'a\nb\r\x1b[2J\x9b\x85\u2028\u202e\udc80 "%s" <script> é'
SERVE = "-m", "tensorbroker", "serve", "--bind", "127.0.0.1:0", "--http", "127.0.0.1:0"

log = logging.getLogger("tensorbroker.somewhere")


def fail():
    raise KeyError(NASTY)


@pytest.mark.parametrize("form", ["text", "json"])
def test_a_record_is_one_printable_line_whatever_it_holds(tmp_path, form, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # pytest's own would have to encode the name
    with logging_to(tmp_path / "log", form, "info"):
        log.debug("left out")
        log.info("client %s joined", NASTY)
        thread = threading.Thread(target=fail)
        thread.start()
        thread.join()
    joined, failed = (tmp_path / "log").read_text("utf-8").splitlines()
    assert joined.isprintable() and failed.isprintable()
    if form == "json":
        record = json.loads(joined)
        assert datetime.datetime.fromisoformat(record.pop("time")).tzinfo
        assert record == {"level": "info", "logger": log.name, "message": f"client {NASTY} joined"}
        assert "KeyError" in json.loads(failed)["traceback"]
    else:
        assert r"INFO tensorbroker.somewhere: client a\nb\r\x1b[2J" in joined and joined.endswith("é joined")
        assert "KeyError" in failed


@posix_only
def test_a_log_file_is_private_and_follows_a_rotation(tmp_path):
    path = tmp_path / "logs" / "log"
    with logging_to(path, "text", "info"):
        log.info("before")
        path.rename(tmp_path / "old")
        log.info("after")
        assert path.read_text().endswith("after\n") and (tmp_path / "old").read_text().endswith("before\n")
        assert path.stat().st_mode & 0o777 == 0o600
        path.parent.rename(tmp_path / "gone")
        log.info("this is lost, and does not raise")


def test_a_log_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(tb.Error, match="cannot write the log file"), logging_to(tmp_path, "text", "info"):
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="systemd is Linux's")
@pytest.mark.parametrize("kind", ["abstract", pytest.param("path", marks=pytest.mark.system)])
def test_systemd_hears_when_the_broker_is_ready_and_when_it_stops(monkeypatch, tmp_path, kind):
    name = f"@{uuid.uuid4()}" if kind == "abstract" else str(tmp_path / "n")
    monkeypatch.setenv("NOTIFY_SOCKET", name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(name.replace("@", "\0"))
        systemd.settimeout(PATIENCE)
        with start_python(*SERVE, "--log-format", "json") as process:
            assert systemd.recv(100) == b"READY=1"
            process.send_signal(signal.SIGTERM)
            assert systemd.recv(100) == b"STOPPING=1"
            output, errors = process.communicate(timeout=PATIENCE)
    assert (process.returncode, output) == (0, "")
    assert [json.loads(line)["message"] for line in errors.splitlines()][-2:] == ["stopping: SIGTERM", "stopped"]


@posix_only
@pytest.mark.system
def test_a_notify_socket_that_is_not_there_is_only_a_warning(monkeypatch, tmp_path):
    monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "n"))
    with start_python(*SERVE) as process:
        assert process.stdout.readline().rstrip().endswith("/")
        process.send_signal(signal.SIGTERM)
        assert "cannot tell systemd READY=1" in process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == 0
