"""What follows from a table's settings for those who write to it."""

import enum
from collections.abc import Hashable

from tensorbroker.images.codec import codec_for
from tensorbroker.protocol import Settings
from tensorbroker.protocol.steps import MARKS
from tensorbroker.wire import CHUNK, FLOAT64, SMALL, Header, Limits, schema_of

SMALL_TABLE = 4 * CHUNK  # Inserts of images into a table of fewer bytes are never joined.


class Pace(enum.Enum):
    """How an insert stands to the rate limiter."""

    PACED = enum.auto()
    UNPACED = enum.auto()  # It earns no samples, and takes its turn among this client's other inserts.
    APART = enum.auto()  # It is unpaced, and does not wait for those either.


PACED, UNPACED, APART = Pace  # Looking a member up on its class is slow.


class Description:
    """A table as its broker last described it. Only its cache of headers changes, a key at a time."""

    def __init__(self, settings: Settings, address: Header, limits: Limits, tuple_names: bytes | None = None) -> None:
        self.settings, self._address, data = settings, address, settings["like"]
        self.schema = schema_of(data, limits, tuple_names) if data else None
        self.codec = codec_for(self.schema, settings["frames"], settings["compress"]) if self.schema else None
        self.images = self.codec if self.codec and self.codec.groups else None
        self.length: int | None = settings.get("length")
        self.is_limited, self.is_seeded = settings["samples_per_insert"] is not None, "seed" in settings
        self._headers: dict[Hashable, Header] = {}  # The batcher joins writes that have the same header object.
        self.paced_headers = self.insert(False, PACED), self.insert(True, PACED)  # The second is for priorities.
        self.row_bytes = (self.schema.item_bytes if self.schema else 0) + (MARKS.nbytes if self.length else 0)
        self.joined_rows = 0
        """A paced write of up to so many rows has only to be copied, and joined with its neighbours."""
        is_small = self.images and (settings["max_bytes"] or SMALL_TABLE) < SMALL_TABLE
        if self.schema and not (self.is_limited or self.is_seeded or is_small or self.schema.ragged):
            room = min(CHUNK if self.images else 4 * SMALL, limits.value_bytes) // 2
            self.joined_rows = (room - 1) // (self.row_bytes + FLOAT64.nbytes)

    def insert(self, prioritized: bool, pace: Pace) -> Header:
        if (header := self._headers.get(key := (prioritized, pace is PACED, pace is APART))) is None:
            flags = {"steps": self.length, "unpaced": pace is not PACED, "apart": pace is APART}
            header = {"op": "replay.insert", **self._address, "schema": self.settings["like"]}
            header |= {"prioritized": prioritized, **{flag: True for flag, is_set in flags.items() if is_set}}
            self._headers[key] = header
        return header

    def update(self, fields: tuple[int, ...] | None) -> Header:
        """The header of an update of these columns, or with None of priorities."""
        if (header := self._headers.get(key := ("update", fields))) is None:
            header = {"op": "replay.update", **self._address}
            if fields is not None:
                header |= {"op": "replay.assign", "schema": self.settings["like"], "fields": fields, "apart": True}
            self._headers[key] = header
        return header
