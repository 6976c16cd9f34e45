"""The hosts themselves, on which the other tests here and some benchmarks rest."""

import socket
import time
import uuid

import psutil
import pytest

from benchmarks.harness.figures import Skipped
from benchmarks.harness.hosts import Network
from benchmarks.harness.workloads import ROOT
from tests.helpers import PATIENCE, posix_only, start_script, until

pytestmark = [pytest.mark.system, posix_only]


class Mailbox:
    def __init__(self):
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind(("0.0.0.0", 9))
        self._socket.settimeout(PATIENCE)

    def send(self, ip, text):
        self._socket.sendto(text.encode(), (ip, 9))

    def receive(self):
        return self._socket.recv(100).decode()


class Stream:
    def __init__(self):
        self._listener = socket.create_server(("0.0.0.0", 9))

    def send(self, ip, size):
        with socket.create_connection((ip, 9)) as connection:
            connection.sendall(bytes(size))

    def receive(self):
        with self._listener.accept()[0] as connection:
            return len(connection.makefile("rb").read())


def test_a_host_has_its_own_shared_memory_and_sees_only_the_switch(network):
    one, other, name = network.host(), network.host(), uuid.uuid4().hex
    one.run("touch", f"/dev/shm/{name}")
    assert one.run("ls", "/dev/shm").split() == [name]
    assert other.run("ls", "/dev/shm") == ""
    assert [route.split()[0] for route in one.run("ip", "route").splitlines()] == ["10.0.0.0/24"]


@pytest.mark.parametrize("slow_end", ["sender", "receiver"])
def test_a_link_is_counted_and_never_faster_than_its_rate(network, slow_end):
    sender, receiver = (network.host(rate="40mbit" if end == slow_end else None) for end in ("sender", "receiver"))
    source, sink, size = sender.make(Stream), receiver.make(Stream), 2_000_000
    source.ready(), sink.ready()
    started, received = time.monotonic(), sink.start("receive")
    source.send(receiver.ip, size)
    assert received.result() == size
    assert time.monotonic() - started > 0.8 * size / 5e6  # less the first burst
    assert size < receiver.traffic().received < 1.2 * size
    assert receiver.traffic().sent < 0.1 * size < size < sender.traffic().sent


def test_a_cut_drops_both_directions_and_deafness_one(network):
    one, other = network.host(), network.host()
    near, far = one.make(Mailbox), other.make(Mailbox).ready()
    near.send(other.ip, "first")
    assert far.receive() == "first"
    with one.cut():
        near.send(other.ip, "cut"), far.send(one.ip, "cut")
    with one.deaf():
        near.send(other.ip, "deaf"), far.send(one.ip, "deaf")
    far.send(one.ip, "mended")
    assert (near.receive(), far.receive()) == ("mended", "deaf")


def test_all_that_ran_on_a_host_ends_when_its_owner_is_killed(network):
    script = """
        import time
        from benchmarks.harness.hosts import Network

        with Network() as network:
            network.host().start("setsid", "sh", "-c", "sleep 100 & echo started; wait")
            time.sleep(100)
    """
    with start_script(script, cwd=ROOT) as owner:
        assert owner.stdout.readline() == "started\n"
        family = psutil.Process(owner.pid).children(recursive=True)
        assert {"cat", "sh"} <= {process.name() for process in family}
    until(lambda: not any(map(_runs, family)))


def test_the_reason_is_given_where_hosts_cannot_be_made(network, monkeypatch, tmp_path):
    refusing = tmp_path / "tc"
    refusing.write_text("#!/bin/sh\necho no such qdisc >&2\nexit 1\n")
    refusing.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    with pytest.raises(Skipped, match="cannot be made here: no such qdisc"), Network():
        pass
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Skipped, match=r"unshare, .* cannot be found"), Network():
        pass


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
