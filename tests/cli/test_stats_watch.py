"""`tensorbroker stats --watch`, as a process of its own."""

import contextlib
import json
import os
import signal

import pytest

import tensorbroker as tb
from tests.helpers import PATIENCE, posix_only, start_python

ENTER_SCREEN, LEAVE_SCREEN, SHOW_CURSOR = "\x1b[?1049h", "\x1b[?1049l", "\x1b[?25h"


def watch(address, *flags, **options):
    command = "-m", "tensorbroker", "stats", "--watch", "--interval", 0.05, "--connect", address
    return start_python(*command, *flags, **options)


@posix_only
@pytest.mark.system
def test_json_lines_go_on_as_the_broker_comes_and_goes_until_ctrl_c(vacant_address):
    with watch(vacant_address, "--json", "--timeout", 0.3) as process:
        ticks = map(json.loads, process.stdout)
        assert vacant_address in next(ticks)["error"]
        for _ in range(2):
            with tb.serve(bind=vacant_address) as broker:
                assert next(tick for tick in ticks if "error" not in tick)["broker"]["pid"] == broker.pid
            assert next(tick for tick in ticks if "error" in tick).keys() == {"error"}
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 0)


def test_a_pipe_gets_one_report_after_another_and_may_close(shared_broker):
    with watch(shared_broker.address, "--timeout", PATIENCE) as process:
        reports = (line for line in process.stdout if line.startswith("broker  "))
        assert f"pid {shared_broker.pid}," in next(reports)
        assert f"pid {shared_broker.pid}," in next(reports)
        process.stdout.close()
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")


@posix_only
@pytest.mark.system
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_terminal_is_redrawn_and_then_given_back(broker, connect, stop):
    connect(broker.address).store("\x1b]0;title\x07")["k"] = 1
    ours, theirs = os.openpty()
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "LINES": "14"}
    with (
        os.fdopen(ours, encoding="utf-8") as terminal,
        watch(broker.address, "--timeout", 0.3, stdout=theirs, env=environment) as process,
    ):
        os.close(theirs)
        shown = ""
        while "more lines" not in shown:
            shown += terminal.readline()
        broker.close()
        while "The broker is gone" not in shown:
            shown += terminal.readline()
        process.send_signal(stop)
        with contextlib.suppress(OSError):  # Linux's end of file, on a terminal
            while character := terminal.read(1):
                shown += character
        assert (process.wait(PATIENCE), process.stderr.read()) == (0, "")
    assert shown.index(ENTER_SCREEN) < shown.index(LEAVE_SCREEN)
    assert SHOW_CURSOR in shown
    assert r"\x1b]0;title\x07" in shown
    assert "\x1b]0;" not in shown
