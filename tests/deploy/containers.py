"""Runs what containers would, with no engine: each command as it is written, on a host made of namespaces.

A container is a bubblewrap sandbox. It has the images' user, a read-only root, and only the volumes and variables that
it is given. Its programs are this environment's, not an image's.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.deploy.helpers import PATH, ROOT
from tests.helpers import until

_SYSTEM = "/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/alternatives", "/etc/ld.so.cache"
_PROGRAMS = ROOT, sys.prefix, sys.base_prefix, ROOT / ".tools"
_GET = """
import http.client, sys
connection = http.client.HTTPConnection(sys.argv[1])
connection.request("GET", sys.argv[2], headers={"Authorization": f"Bearer {sys.argv[3]}"} if sys.argv[3] else {})
response = connection.getresponse()
print(response.status, response.read().decode())
"""


class Process:
    def __init__(self, host, log, *command, **options):
        self._log = log
        with log.open("wb") as file:
            self.popen = host.start(*command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, **options)

    @property
    def output(self):
        return self._log.read_text()

    def wait_until(self, condition):
        def met():
            ended, value = self.popen.poll() is not None, condition()
            assert value or not ended, f"it exited early:\n{self.output}"
            if not value:  # a condition may start a process, so it is asked less often than `until` would
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.popen.wait(0.2)
            return value

        return until(met, timeout=120)

    def expect(self, text):
        self.wait_until(lambda: text in self.output)

    def succeeds(self):
        assert self.popen.wait(180) == 0, self.output


class Site:
    def __init__(self, network, folder):
        self.network, self._folder, self._numbers = network, folder, itertools.count()
        self._visitor = network.host()
        (folder / "hosts").write_text("127.0.0.1 localhost\n")
        (folder / "passwd").write_text("tensorbroker:x:10001:10001::/tmp:/bin/sh\n")

    def host(self, name=None):
        """A new host, which containers find by this name."""
        host = self.network.host()
        if name:
            with (self._folder / "hosts").open("a") as hosts:
                hosts.write(f"{host.ip} {name}\n")
        return host

    def volume(self, name=None):
        path = self._folder / f"volume-{name or next(self._numbers)}"
        path.mkdir(exist_ok=True)
        return path

    def start(self, host, command, variables, mounts):
        """`mounts` maps each path in the container to its folder and whether that is read-only."""
        sandbox = ["bwrap", "--unshare-user", "--uid", 10001, "--gid", 10001, "--dev", "/dev", "--proc", "/proc"]
        for target, (source, read_only) in mounts.items():
            sandbox += ["--ro-bind" if read_only else "--bind", source, target]
        for path in *_SYSTEM, *_PROGRAMS:
            sandbox += ["--ro-bind-try", path, path]
        for name in "hosts", "passwd":
            sandbox += ["--ro-bind", self._folder / name, Path("/etc", name)]
        sandbox += ["--remount-ro", "/", "--chdir", "/", "--clearenv"]
        imports = os.pathsep.join(str(ROOT / folder) for folder in ("broker", "workers", "."))
        image = {"PATH": PATH, "PYTHONPATH": imports, "HOME": "/tmp", "PYTHONUNBUFFERED": "1"}
        for name, value in (image | variables).items():
            sandbox += ["--setenv", name, value]
        return Process(host, self._folder / f"{next(self._numbers)}.log", *sandbox, *command)

    def get(self, address, path, token=""):
        """The status and the body of a request from another host. The status is None if nothing listens."""
        try:
            status, _, body = self._visitor.run(sys.executable, "-ISc", _GET, address, path, token).partition(" ")
        except RuntimeError as error:
            if "ConnectionRefusedError" not in str(error):
                pytest.fail(str(error))
            return None, ""
        return int(status), body

    def json(self, address, path, token=""):
        status, body = self.get(address, path, token)
        assert status == 200, body
        return json.loads(body)
