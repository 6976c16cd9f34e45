"""Each process has the version that a test intends, without which the other tests here could not fail."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.system


def test_a_released_script_spawns_released_brokers_and_relays(release, current):
    script = """
        import tensorbroker as tb
        with tb.serve() as broker, tb.serve(upstream=broker.address) as relay:
            print(broker.pid, relay.pid)
    """
    pids = set(map(int, release.run_script(script).stdout.split()))
    assert len(pids & release.checked_pids()) == 2
    assert release.package_file != current.package_file


def test_a_process_with_the_wrong_version_exits(release, current):
    variables = os.environ | release.variables | {"PYTHONPATH": current.variables["PYTHONPATH"]}
    result = subprocess.run([sys.executable, "-c", "pass"], env=variables, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"but has {current.package_file}" in result.stderr


def test_a_released_script_reads_through_a_released_relay(release, released_relay, connect, namespace):
    connect(released_relay.address).store()["greeting"] = "hello"
    script = """
        import sys
        import tensorbroker as tb
        with tb.connect(sys.argv[1], namespace=sys.argv[2]) as client:
            print(client.store()["greeting"])
    """
    assert release.run_script(script, released_relay.address, namespace).stdout == "hello\n"
