import os
import signal

import pytest

import tensorbroker as tb
from tensorbroker.journal import keyed, log, table


class Site:
    """A folder and an address, and the broker that serves the one at the other for now."""

    def __init__(self, path, address):
        self.path, self.address, self.broker = path, address, None

    def start(self, **options):
        self.broker = tb.serve(bind=self.address, data_dir=self.path, **options)

    def stop(self):
        if self.broker:
            self.broker.close()
        self.broker = None

    def kill(self):
        os.kill(self.broker.pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        self.stop()

    def restart(self, how="kill", **options):
        getattr(self, how)()
        self.start(**options)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data"


@pytest.fixture
def site(path, vacant_address):
    site = Site(path, vacant_address)
    yield site
    site.stop()


@pytest.fixture
def client(site, connect):
    """A client that outlives the site's brokers."""
    site.start()
    return connect(site.address)


@pytest.fixture
def small_files(monkeypatch):
    """Files of 2 KB in place of 1 MB, so that a few writes roll, copy and delete them."""
    for module in log, keyed, table:
        monkeypatch.setattr(module, "SMALLEST_FILE", 2048)
