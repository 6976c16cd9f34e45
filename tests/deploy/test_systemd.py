"""The unit, before systemd's own checker, and its broker, traced to see that the unit forbids nothing that it does."""

import re
import shlex
import socket

import numpy as np
import pytest

import tensorbroker as tb
from tensorbroker.server.auth import Keyring
from tests.deploy.containers import Process
from tests.deploy.helpers import DEPLOY, needs, read, run
from tests.helpers import PATIENCE
from tests.workers.commands import PROGRAM

pytestmark = [pytest.mark.system, needs("systemd-analyze")]

UNIT = read("systemd/tensorbroker.service").replace("/opt/tensorbroker/bin/tensorbroker", str(PROGRAM))


def setting(name):
    return re.findall(rf"^{name}=(.*)$", UNIT, re.MULTILINE)


def system_calls(group):
    names = re.findall(r"^ +([@\w-]+)$", run("systemd-analyze", "syscall-filter", group), re.MULTILINE)
    return {call for name in names for call in (system_calls(name) if name[0] == "@" else [name])}


def use_a_broker(key):
    with tb.connect("127.0.0.1:5555", key=key) as client:
        replay = client.replay("t", capacity=8, alpha=1, frames={"obs": 2})
        replay.insert({"obs": np.ones((8, 4, 84, 84), np.uint8), "large": np.ones((8, 1 << 16))})
        replay.sample(4)
        client.weights("w").publish(np.ones(1 << 16))
        assert client.stats()["broker"]["shm"]["created"]
        client.reset()


def test_systemd_accepts_the_unit_and_finds_it_confined(tmp_path):
    unit = tmp_path / "tensorbroker.service"
    unit.write_text(UNIT)
    run("systemd-analyze", "verify", "--recursive-errors=no", unit)  # with this flag, a warning fails it too
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


@needs("strace")
def test_the_broker_reports_ready_and_stays_within_the_unit(network, tmp_path):
    config = (DEPLOY / "systemd" / "tensorbroker.toml").read_text()
    (tmp_path / "tensorbroker.toml").write_text(config.replace(f"/var/lib/{setting('StateDirectory')[0]}", "state"))
    (tmp_path / "http-token").write_text("a-token-for-the-test\n")
    key, host = Keyring(tmp_path / "keys").create(), network.host()
    command = [word.replace("/etc/tensorbroker", str(tmp_path)) for word in shlex.split(*setting("ExecStart"))]

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(PATIENCE)
        tracer = (
            "strace",
            "--follow-forks",
            f"--output={tmp_path / 'trace'}",
            f"--env=NOTIFY_SOCKET={tmp_path / 'notify'}",
        )
        broker = Process(host, tmp_path / "log", *tracer, *command)
        assert b"READY=1" in manager.recv(4096)
        host.make(use_a_broker, key).ready()
        host.shell(f"kill {(tmp_path / 'trace').read_text().split()[0]}")
        broker.succeeds()
    assert (tmp_path / "state" / "FORMAT").exists()

    trace = (tmp_path / "trace").read_text()
    allowed, denied = setting("SystemCallFilter")
    calls = set(re.findall(r"^\d+ +(\w+)\(", trace, re.MULTILINE))
    families = set(re.findall(r"^\d+ +socket\((\w+)", trace, re.MULTILINE))
    assert "bind" in calls
    assert calls <= system_calls(allowed) - system_calls(denied.removeprefix("~"))
    assert {"AF_INET"} <= families <= set(setting("RestrictAddressFamilies")[0].split())
