"""What the stats say of how a broker started."""

import socket

from tensorbroker.config.options import configure
from tests.monitor.run import Run


def test_the_address_is_one_that_clients_can_use(client, shared_broker):
    broker = client.stats()["broker"]
    assert (broker["address"], broker["needs_key"], broker["recovered"]) == (shared_broker.address, False, 0)
    run = Run()
    run.reporter.note_start(configure(bind="0.0.0.0:7", insecure=True))
    assert run.stats()["broker"]["address"] == f"tcp://{socket.gethostname()}:7"
