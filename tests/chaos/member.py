"""One client of the run, with its diary and what it knows of the era."""

import contextlib
import logging

import tensorbroker as tb
from tests.chaos.history import Diary

CLIENT_PATIENCE = 600  # This is far above any fault, so that no outage excuses an error.


class Member:
    def __init__(self, addresses, key, shm, folder, number, era):
        logging.getLogger("tensorbroker").setLevel(logging.ERROR)  # Long waits are expected.
        self.number, self._era, self._diary = number, era, Diary(folder, number)
        self.heard = era.value
        """The era of which the client is sure to have heard. Only from then on can it drop what it had fetched."""
        self.client = tb.connect(addresses, namespace="chaos", key=key, shm=shm, timeout=CLIENT_PATIENCE)
        self.note = self._diary.note

    @property
    def era(self):
        return self._era.value

    def hear(self):
        """Makes a round trip to each shard if a new era has begun. Any news of it comes ahead of the replies."""
        if (era := self.era) != self.heard:
            self.stats()
            self.heard = era

    def stats(self):
        """Each shard's figures. The public calls ask only the first shard, or only those that seem to be up."""
        first = self.client._connector
        return [each.connection.call({"op": "broker.stats"}).result["stats"] for each in (first, *first.others)]

    def close(self):
        with contextlib.suppress(tb.Error):
            self.client.close(timeout=0)
        self._diary.close()
