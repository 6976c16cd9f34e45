"""The Ray actor that reserves part of a node, and runs one process there: a broker, a relay, a learner or an actor."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import psutil
import ray

import tensorbroker as tb
from tensorbroker_workers import process
from tensorbroker_workers.options import ActorOptions, LearnerOptions, WorkerOptions
from tensorbroker_workers.ray.folder import CLIENT_KEY, PrivateFolder
from tensorbroker_workers.ray.outputs import Changes, GrowingFolder, WatchedFolder

POLL_SECONDS = 0.25
TAIL_BYTES = 8_000  # This much of a dead actor's output is shown.

_node_ip: Callable[[], str] = ray.util.get_node_ip_address


@dataclass(frozen=True)
class Node:
    id: str
    ip: str


@dataclass(frozen=True)
class JobStatus:
    exit_code: int | None  # It is None while the process runs.
    output: str
    files: Changes
    events: dict[str, bytes] = field(default_factory=dict)  # TensorBoard's files have grown by these bytes.


class Slot:
    """Holds one process and one private folder, which end when the slot does, however it ends.

    Call `open` first. Ray runs two calls at a time, so that `interrupt` and `close` can pass a call that waits.
    """

    _folder: PrivateFolder
    _keys: Path
    _broker: "tb.Broker | None" = None
    _job: subprocess.Popen[bytes] | None = None

    def open(self, keys: dict[str, bytes]) -> Node:
        for name in [name for name in os.environ if name.startswith("TENSORBROKER_")]:
            del os.environ[name]  # These variables describe some other broker.
        self._folder = PrivateFolder()
        self._keys = self._folder.write("keys", keys)
        self._log, self._read = self._folder.path / "output", 0
        return Node(ray.get_runtime_context().get_node_id(), _node_ip())

    def serve(self, upstream: str | None = None) -> tuple[str, str]:
        """Starts a broker, or a relay for this node's actors. Returns its address, and that of its page."""
        if upstream:
            self._broker = tb.serve(upstream=upstream, upstream_key=self._keys / CLIENT_KEY, keys=self._keys)
        else:
            host = _node_ip()
            self._broker = tb.serve(bind=f"tcp://[{host}]:0" if ":" in host else f"tcp://{host}:0", keys=self._keys)
        return self._broker.address, f"{self._broker.http}/"

    def wait_for_exit(self) -> None:
        """Returns when the broker or the relay has died."""
        assert self._broker
        with contextlib.suppress(psutil.NoSuchProcess):
            child = psutil.Process(self._broker.pid)
            while process.alive(child):
                time.sleep(POLL_SECONDS)

    def act(self, options: ActorOptions) -> JobStatus:
        """Runs an actor to its end."""
        exit_code = self._start(options, options.name).wait()
        return JobStatus(exit_code, self._log.read_bytes()[-TAIL_BYTES:].decode(errors="replace"), {})

    def learn(self, options: LearnerOptions, files: dict[str, bytes]) -> None:
        """Starts the learner, in a folder that holds these files."""
        self._out, self._asked_out = WatchedFolder(self._folder.write("out", files)), options.out
        self._events = GrowingFolder(self._folder.write("events", {}))
        tensorboard = self._events.path if options.tensorboard else None
        self._start(replace(options, out=self._out.path, tensorboard=tensorboard), "learner")

    def follow(self) -> JobStatus:
        """What the learner has printed and written since the last call."""
        assert self._job
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._job.wait(POLL_SECONDS)
        exit_code = self._job.returncode
        with self._log.open("rb") as log:
            log.seek(self._read)
            lines = b"".join(line for line in log if line.endswith(b"\n") or exit_code is not None)
        self._read += len(lines)
        output = lines.decode(errors="replace").replace(str(self._out.path), str(self._asked_out))
        return JobStatus(exit_code, output, self._out.changes(), self._events.additions())

    def interrupt(self) -> None:
        if self._job:
            self._job.terminate()

    def close(self) -> None:
        try:
            if self._job:
                self._job.kill()
                self._job.wait()
            if self._broker:
                self._broker.close()
        finally:
            self._folder.close()

    def _start(self, options: WorkerOptions, name: str) -> subprocess.Popen[bytes]:
        fields = asdict(replace(options, key=str(self._keys / CLIENT_KEY)))
        with self._log.open("ab") as log:
            self._job = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "tensorbroker_workers.ray.job", name],  # The name is for `ps`.
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
            )
        assert self._job.stdin
        self._job.stdin.write(json.dumps(fields, default=os.fspath).encode() + b"\n")
        return self._job
