"""`serve --daemon` and `stop`, with real processes."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys

import psutil
import pytest
from click.testing import CliRunner

import tensorbroker as tb
from tensorbroker import _posix
from tensorbroker.cli import main
from tests.helpers import PATIENCE, in_thread, posix_only, start_python, start_script, until
from tests.server.test_spawn import is_gone


class Daemons:
    """Runs the two commands with their default files in a folder of the test's own."""

    def __init__(self, folder):
        self.folder, self.started = folder / "tensorbroker", []

    def try_serve(self, *flags):
        """The output ends only if the daemon has let go of the command's pipes."""
        command = "-m", "tensorbroker", "serve", "--daemon", "--bind", "127.0.0.1:0", "--http", "127.0.0.1:0", *flags
        done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, timeout=PATIENCE)
        self.started += [psutil.Process(int(pid)) for pid in re.findall(r"as pid (\d+)", done.stdout)]
        return done

    def serve(self, *flags):
        done = self.try_serve(*flags)
        assert (done.returncode, done.stderr) == (0, "")
        return re.search(r"tcp://[\d.:]+", done.stdout)[0], self.started[-1]

    def stop(self, *flags):
        return CliRunner().invoke(main, ["stop", *map(str, flags)], catch_exceptions=False)

    def file(self, suffix):
        (found,) = self.folder.glob(f"*.{suffix}")
        return found


@pytest.fixture
def daemons(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    daemons = Daemons(tmp_path)
    yield daemons
    for process in daemons.started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
            process.resume()
            until(lambda process=process: is_gone(process))


def test_a_daemon_serves_once_the_command_returns_and_has_ended_once_stop_does(daemons, tmp_path):
    address, process = daemons.serve("--log-format", "json", "--data-dir", tmp_path / "data")
    with tb.connect(address) as client:
        assert client.stats()["broker"]["pid"] == process.pid == int(daemons.file("pid").read_text())
    result = daemons.stop()
    assert (result.exit_code, result.output) == (0, "stopped\n")
    os.close(_posix.try_lock(tmp_path / "data" / "FORMAT"))
    until(lambda: is_gone(process))
    assert list(daemons.folder.iterdir()) == [daemons.file("log")]
    messages = [json.loads(line)["message"] for line in daemons.file("log").read_text().splitlines()]
    assert address in messages[-3] and messages[-1] == "stopped"


def test_a_daemon_that_cannot_start_fails_with_the_brokers_own_error(daemons, shared_broker):
    done = daemons.try_serve("--bind", shared_broker.address)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(f"Error: cannot listen on {shared_broker.address}: .+\n", done.stderr)
    assert "cannot listen" in daemons.file("log").read_text()
    assert daemons.stop().output.startswith("no broker is running")


def test_stop_leaves_alone_the_process_that_a_stale_pid_file_names(daemons, tmp_path):
    with start_script("print(input())") as bystander:
        (tmp_path / "b.pid").write_text(f"{bystander.pid}\n")
        result = daemons.stop("--pid-file", tmp_path / "b.pid")
        assert (result.exit_code, result.output.startswith("no broker is running")) == (0, True)
        assert bystander.communicate("alive\n", PATIENCE)[0] == "alive\n"
    assert not any(tmp_path.iterdir())


def test_stop_signals_nobody_even_if_another_program_locks_the_file(daemons, tmp_path):
    with start_script("print(input())") as bystander:
        (tmp_path / "b.pid").write_text(f"{bystander.pid}\n")
        lock = _posix.try_lock(tmp_path / "b.pid")
        result = daemons.stop("--pid-file", tmp_path / "b.pid", "--timeout", "50ms")
        os.close(lock)
        assert (result.exit_code, "has not stopped after 0.05 s" in result.output) == (1, True)
        assert bystander.communicate("alive\n", PATIENCE)[0] == "alive\n"


@pytest.mark.parametrize("command", ["serve", "stop"])
def test_a_file_that_is_no_pid_file_is_left_as_it_is(tmp_path, command, monkeypatch):
    monkeypatch.setattr("tensorbroker.cli.lifecycle.make_service", lambda _: pytest.fail("it was accepted"))
    (tmp_path / "notes").write_text("1. my notes")
    result = CliRunner().invoke(main, [command, "--pid-file", str(tmp_path / "notes")])
    assert (result.exit_code, "not a pid file" in result.output) == (1, True)
    assert (tmp_path / "notes").read_text() == "1. my notes"


@pytest.mark.system
def test_what_was_acknowledged_is_there_after_a_stop_or_a_kill(daemons, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # which the daemon leaves, and its relative paths must not
    for start in range(3):
        address, process = daemons.serve("--data-dir", "data")
        with tb.connect(address, shm=False) as client:
            assert client.store().add("starts", 1) == start + 1
        if start == 1:
            process.kill()  # which leaves a stale pid file
            until(lambda process=process: is_gone(process))
        else:
            assert daemons.stop().exit_code == 0


@pytest.mark.system
def test_of_daemons_that_start_at_once_one_serves_and_the_others_name_it(daemons):
    attempts = [attempt.result(PATIENCE) for attempt in [in_thread(daemons.try_serve) for _ in range(3)]]
    (winner,) = daemons.started
    assert sorted(done.returncode for done in attempts) == [0, 1, 1]
    assert all(f"(pid {winner.pid}) already holds" in done.stderr for done in attempts if done.returncode)
    assert int(daemons.file("pid").read_text()) == winner.pid


@pytest.mark.system
def test_a_stale_request_does_not_stop_the_next_daemon_nor_stop_another_daemon(daemons, tmp_path):
    (tmp_path / "a.pid.stop").touch()
    address, _ = daemons.serve("--pid-file", tmp_path / "a.pid")
    daemons.serve()
    assert daemons.stop().output == "stopped\n"
    with tb.connect(address, timeout=5) as client:
        assert client.stats()["broker"]["pid"] == int((tmp_path / "a.pid").read_text())


@posix_only
@pytest.mark.system
def test_stop_fails_for_a_broker_that_hangs_or_dies_instead(daemons):
    _, process = daemons.serve()
    process.suspend()
    result = daemons.stop("--timeout", 0)
    assert (result.exit_code, f"(pid {process.pid}) has not stopped" in result.output) == (1, True)
    daemons.file("stop").unlink()
    stopping = in_thread(daemons.stop)
    until(lambda: any(daemons.folder.glob("*.stop")))
    process.kill()
    result = stopping.result(PATIENCE)
    assert (result.exit_code, "ended before it had stopped cleanly" in result.output) == (1, True)


@posix_only
@pytest.mark.system
def test_a_daemon_has_its_own_session_and_removes_its_pid_file_at_sigterm(daemons):
    _, process = daemons.serve()
    assert os.getsid(process.pid) == process.pid
    process.send_signal(signal.SIGTERM)
    until(lambda: is_gone(process))
    assert list(daemons.folder.iterdir()) == [daemons.file("log")]
    assert "stopping: SIGTERM" in daemons.file("log").read_text()


@posix_only
@pytest.mark.system
def test_ctrl_c_while_a_daemon_starts_leaves_none_behind(daemons, tmp_path):
    os.mkfifo(tmp_path / "slow.toml")  # reading it waits for a writer, as a long recovery would
    with start_python("-m", "tensorbroker", "serve", "--daemon", "--config", tmp_path / "slow.toml") as command:
        with (tmp_path / "slow.toml").open("w"):
            daemons.started += psutil.Process(command.pid).children()
            command.send_signal(signal.SIGINT)
            assert "Traceback" not in command.communicate(timeout=PATIENCE)[1]
        assert command.returncode == 130
    assert [is_gone(process) for process in daemons.started] == [True]
