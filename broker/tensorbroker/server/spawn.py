"""`tb.serve`: a broker in a child process."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, Literal, Self

from tensorbroker import _posix
from tensorbroker._errors import BY_NAME, Error
from tensorbroker.net.address import STOPPED_HERE

_running: set["Broker"] = set()  # This set lets a broker outlive the variable that it was assigned to.


class Broker:
    """A running broker, made by `tb.serve`. It stops at `close`, or when the process that started it ends."""

    address: str
    """Where clients connect: "tcp://127.0.0.1:port"."""
    http: str
    """Where its stats are: "http://127.0.0.1:port"."""
    pid: int

    def __init__(self, options: dict[str, Any]) -> None:
        self._process = spawn()
        assert self._process.stdin
        self.pid, self._lifeline = self._process.pid, self._process.stdin
        self.address = self.http = ""
        _running.add(self)
        try:
            report = instruct(self._process, options)
        except BaseException:
            self.close()
            raise
        # In a virtual environment on Windows, the process that we started is only a launcher.
        self.address, self.http, self.pid = report["address"], report["http"], report["pid"]
        STOPPED_HERE.discard(self.address)

    def close(self) -> None:
        """Stops the broker and waits for it. In a forked child this does nothing."""
        if self in _running:
            _running.discard(self)
            STOPPED_HERE.add(self.address)
            self._lifeline.close()
            try:
                self._process.wait(30)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
                raise Error(f"the broker (pid {self.pid}) did not stop within 30 s, and was killed") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorbroker.Broker {self.address} pid {self.pid}>"


def serve(
    *,
    config: str | os.PathLike[str] | None = None,
    bind: str | None = None,
    pub: str | None = None,
    http: str | None = None,
    http_token: str | None = None,
    max_memory: int | str | None = None,
    quotas: Mapping[str, int | str] | None = None,
    lease: float | str | None = None,
    limits: Mapping[str, int | str] | None = None,
    data_dir: str | os.PathLike[str] | None = None,
    fsync: Literal["never", "second", "always"] | None = None,
    salvage: bool = False,
    keys: str | os.PathLike[str] | None = None,
    insecure: bool | None = None,
    upstream: str | None = None,
    upstream_key: str | os.PathLike[str] | None = None,
) -> Broker:
    """Starts a broker in a child process, by default on free loopback ports.

    The options are the flags of `tensorbroker serve`, and win over those in the TOML file `config`.
    """
    return Broker(dict(locals()))


def spawn(*, daemon: bool = False) -> "subprocess.Popen[bytes]":
    """Starts `cli/child.py`, out of reach of the Ctrl-C that a terminal or a notebook sends to our whole group."""
    # Without a window of its own, a daemon outlives the console.
    windows_flags = ["CREATE_NEW_PROCESS_GROUP", *(["CREATE_NO_WINDOW"] if daemon else [])]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "tensorbroker.cli.child", *(["--daemon"] if daemon else [])],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        bufsize=0,
        env={**os.environ, "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,
        creationflags=sum(getattr(subprocess, flag, 0) for flag in windows_flags),
    )


def instruct(process: "subprocess.Popen[bytes]", options: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a child its options, and returns its report once it serves. Raises the error that stopped it."""
    assert process.stdin and process.stdout
    with process.stdout as output:
        with contextlib.suppress(OSError):  # A child that has died is reported by the read below.
            process.stdin.write(json.dumps(options, default=_plain).encode() + b"\n")
        if not (line := output.readline()):
            raise Error(f"the broker died at its start, with exit code {process.wait()}")
    report: dict[str, Any] = json.loads(line)
    if "error" in report:
        raise BY_NAME[report["error"]](report["message"])
    return report


def _plain(option: Any) -> Any:
    """An option as JSON can hold it."""
    if isinstance(option, Mapping):
        return dict(option)
    return os.fspath(option) if isinstance(option, os.PathLike) else str(option)


def _disown() -> None:
    """A forked child neither stops its parent's brokers, nor keeps them alive."""
    for broker in _running:
        with contextlib.suppress(OSError):
            broker._lifeline.close()
    _running.clear()


_posix.around_fork(in_child=_disown)
