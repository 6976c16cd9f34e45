"""FSDP2 and DTensors, on real ranks. The cases are in `sharded.py`."""

import contextlib
import os
import sys
from pathlib import Path

import pytest

from tests.helpers import in_thread, start_python

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
]


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("size", "shm"), [(2, True), (4, False)])
def test_ranks_publish_and_load_together(shared_broker, client, namespace, size, shm):
    script = Path(__file__).with_name("sharded.py")
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": script.parents[3]}
    command = "-m", "tests.client.weights.sharded", shared_broker.address, namespace, shm
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(start_python(*command, rank, size, **options)) for rank in range(size)]
        outputs = [each.result() for each in [in_thread(rank.communicate) for rank in ranks]]
    assert [rank.returncode for rank in ranks] == [0] * size, "\n".join(stderr for _, stderr in outputs)
    assert {len(stdout.split()) for stdout, _ in outputs} == {script.read_text().count("\n@case")}
