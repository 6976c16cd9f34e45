"""A real Ray cluster of two nodes, in a network namespace that has only loopback."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.workers.commands import PROGRAM, command

NODES = "127.0.0.2", "127.0.0.3"
HEAD = f"{NODES[0]}:6379"

_USER = ["--user"] if os.name == "posix" and os.geteuid() else []
_NODE = "--block", "--num-cpus=2", "--object-store-memory=100000000", "--disable-usage-stats"


class Cluster:
    def __init__(self, holder, root):
        self.enter = ["nsenter", f"--target={holder.pid}", "--net", *_USER, *["--preserve-credentials"] * len(_USER)]
        self.root = root
        self.nodes = []
        # Ray asks for a token by default, so this cluster has one of its own.
        self._ray = "RAY_USAGE_STATS_ENABLED=0", "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex(32)}"

    def start(self, *arguments, home, cwd=None):
        """A command in the namespace, whose temporary files go in a folder of that name."""
        (self.root / home).mkdir(exist_ok=True)
        return command(*arguments, program=(*self.enter, "env", f"TMPDIR={self.root / home}", *self._ray), cwd=cwd)

    def train(self, *arguments, cwd=None):
        return self.start(PROGRAM, "train", *arguments, "--ray", HEAD, home="driver", cwd=cwd)

    def python(self, *arguments):
        """Runs an interpreter in the namespace, and returns the last line that it prints."""
        with self.start(sys.executable, *arguments, home="driver") as script:
            assert script.wait() == 0, script.output
            return script.output.splitlines()[-1]

    def processes(self, word=""):
        """The run's processes, on either node, that have this word in their command."""
        found = []
        for child in (child for node in self.nodes for child in node.survivors()):
            with contextlib.suppress(psutil.NoSuchProcess):
                words = child.cmdline()
                ours = "-m" in words and words[words.index("-m") + 1].startswith("tensorbroker")
                if (ours or "".join(words).startswith("ray::Slot")) and (not word or word in words):
                    found.append(child)
        return found

    def folders(self):
        return list(self.root.glob("*/tensorbroker-run-*"))


@contextlib.contextmanager
def two_nodes():
    pytest.importorskip("ray")
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        pytest.skip("a network namespace needs Linux, util-linux and iproute2")
    unshare = ["unshare", *_USER, *["--map-root-user"] * len(_USER), "--net"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        holder = subprocess.Popen([*unshare, "sh", "-c", "ip link set lo up && echo && exec cat"], text=True, **pipes)
        stack.enter_context(holder)
        if not holder.stdout.readline():
            pytest.skip(f"can't make a network namespace: {holder.stderr.read().strip()}")
        # Not pytest's folder, whose path is too long for Ray's sockets.
        cluster = Cluster(holder, Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))))
        roles = ("--head", "--include-dashboard=false", f"--temp-dir={cluster.root}/ray"), (f"--address={HEAD}",)
        for ip, role in zip(NODES, roles, strict=True):
            start = sys.executable, "-m", "ray.scripts.scripts", "start", *_NODE, *role, f"--node-ip-address={ip}"
            cluster.nodes.append(node := stack.enter_context(cluster.start(*start, home=ip)))
            node.wait_until(lambda: "Ray runtime started" in node.output)
        yield cluster
