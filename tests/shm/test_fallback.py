"""Without shared memory the same calls work over the socket, and say so once."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

import tensorbroker as tb
from tests.helpers import until
from tests.shm.helpers import block, is_mapped, linux_only, mark_of, pool_of
from tests.shm.routes import ROUTES, through_pop

pytestmark = linux_only
resource = pytest.importorskip("resource")

WARNING = "shared memory is unavailable"


def use_everything(client):
    for route in ROUTES:
        carry = route(client)
        assert [mark_of(carry(block(mark))) for mark in range(3)] == [0, 1, 2]
    queue = client.queue("reserved", capacity=1)
    with queue.reserve(like=block(0)) as out:
        out[:] = 4
    assert mark_of(queue.pop()) == 4


def test_a_missing_folder_costs_one_log_line(connect, monkeypatch, tmp_path, capfd, caplog):
    monkeypatch.setenv("TENSORBROKER_SHM_DIR", str(tmp_path / "missing"))
    with tb.serve() as broker:
        client = connect(broker.address)
        use_everything(client)
        with pytest.raises(tb.Invalid, match="shared memory"):
            client.store().shared("live", like=block(0))
    (line,) = capfd.readouterr().err.splitlines() + caplog.messages
    assert WARNING in line
    assert "missing" in line


def test_a_broker_that_cannot_grow_a_file_logs_once_leaves_none_and_recovers(connect, monkeypatch, tmp_path, capfd):
    monkeypatch.setenv("TENSORBROKER_SHM_DIR", str(tmp_path))
    with tb.serve() as broker:
        client = connect(broker.address)
        usual = resource.prlimit(broker.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, (100_000, usual[1]))
        use_everything(client)
        left = [path.name for path in tmp_path.glob("*/*")]
        resource.prlimit(broker.pid, resource.RLIMIT_FSIZE, usual)
        assert is_mapped(through_pop(client)(block(1)))
    assert capfd.readouterr().err.count(WARNING) == 1
    assert left == ["nonce"]


def test_a_client_that_finds_no_pages_logs_once_and_leaks_no_segment(broker, connect, monkeypatch, caplog):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "posix_fallocate", no_space)
    client = connect(broker.address)
    use_everything(client)
    assert caplog.text.count(WARNING) == 1
    until(lambda: pool_of(client)["segments"] <= 3)  # the samples', which the broker filled


def test_values_survive_someone_emptying_the_folder(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBROKER_SHM_DIR", str(tmp_path))
    with tb.serve() as broker:
        client = connect(broker.address)
        queue = client.queue("kept", capacity=1)
        queue.put(block(7))
        shutil.rmtree(next(tmp_path.iterdir()))
        assert mark_of(queue.pop()) == 7
        use_everything(client)


def test_a_client_that_cannot_read_the_brokers_proof_uses_the_socket(connect, monkeypatch, tmp_path):
    monkeypatch.setenv("TENSORBROKER_SHM_DIR", str(tmp_path))
    with tb.serve() as broker:
        next(tmp_path.glob("*/nonce")).write_bytes(b"another broker's")
        client = connect(broker.address)
        use_everything(client)
        assert pool_of(client)["created"] == 0


FILL_A_SMALL_FILE_SYSTEM = """
import numpy as np, tensorbroker as tb
with tb.serve() as broker, tb.connect(broker.address) as client:
    queue = client.queue("q", capacity=16)
    for mark in range(16):
        queue.put(np.full(1 << 20, mark, np.uint8))
    assert 0 < client.stats()["broker"]["shm"]["created"] < 16
    assert all((queue.pop() == mark).all() for mark in range(16))
"""


@pytest.mark.system
def test_a_full_file_system_costs_one_log_line_and_no_bus_error(tmp_path):
    mount = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("mounting a small tmpfs needs user namespaces")
    environment = {**os.environ, "TENSORBROKER_SHM_DIR": str(tmp_path)}
    command = [*mount, sys.executable, "-c", FILL_A_SMALL_FILE_SYSTEM]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count(WARNING) == 1
