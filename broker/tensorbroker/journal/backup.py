"""The broker's end of one backup: the volumes of a data folder, one after the other, in parts that a client asks for.

The broker's own volume is as of the backup's start, and each resource as of its turn. A resource that is created after
the start is left out, and so is one that is removed before it has been copied. So two runs of a namespace never mix.
"""

import json
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tensorbroker._errors import Unauthorized
from tensorbroker.core.effects import EntryKey, Stored
from tensorbroker.core.engine import Engine
from tensorbroker.core.namespace import Namespace
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Resource
from tensorbroker.journal.records import Draft
from tensorbroker.journal.recovery import FINISHED, GONE, Receipt
from tensorbroker.journal.snapshots import KeyedSnapshot, Piece, Snapshot, snapshot_of
from tensorbroker.protocol import Reply, Session
from tensorbroker.wire import CHUNK


class Backup:
    """The resources that await their turn, and the snapshot of the one whose turn it is. The loop's thread owns it."""

    def __init__(
        self,
        engine: Engine,
        sessions: Collection[Session],
        covers: Callable[[str], bool],
        on_growth: Callable[[], None],
        now: float,
    ) -> None:
        """`sessions` is a live view. `covers` says whether a namespace belongs in this backup."""
        self._sessions, self._covers, self._on_growth, context = sessions, covers, on_growth, engine.context
        namespaces = [namespace for name, namespace in engine.namespaces.items() if covers(name)]
        self._waiting: deque[tuple[Namespace, Resource, int]] = deque(
            (namespace, resource, _bytes_of(resource))
            for namespace in namespaces
            for resource in namespace.resources.values()
            if not resource.vacant
        )
        self._total = sum(size for _, _, size in self._waiting)
        self._copied = self._size = 0  # These are the bytes of the resources before this one, and of this one.
        self._namespace: Namespace | None = None
        self._missed: list[tuple[str, str, str]] = []
        own: dict[EntryKey, Stored] = {FINISHED + each.name: Stored(None, ()) for each in namespaces if each.finished}
        for removal, tick in context.removals.entries():
            if covers(removal.namespace):
                own[GONE + json.dumps(removal)] = Stored(tick, ())
        self.snapshot: Snapshot | None
        self.snapshot = KeyedSnapshot(None, context.new_origin(now), on_growth, iter(own.items()), len(own))
        self._receipts = _receipts((session for session in sessions if covers(session.namespace)), None)
        self._is_announced = False  # The client has been told of this snapshot's volume.

    @property
    def held(self) -> int:
        return 0 if self.snapshot is None else self.snapshot.held

    def next_part(self) -> Reply:
        """About a chunk of one volume's records. docs/protocol.md gives its fields."""
        self.forget_removed()
        result: dict[str, Any] = {}
        pieces: list[Piece] = []
        if (snapshot := self.snapshot or self._begin_next()) is not None:
            if self._namespace and not self._covers(self._namespace.name):
                raise Unauthorized("this client's key has lost some of its namespaces since the backup began")
            if not self._is_announced:
                result |= {"volume": snapshot.volume, "begin": snapshot.identity, "size": self._size}
                self._is_announced = True
            pieces = self._take(snapshot)
            result |= {"format": snapshot.format, "whole": self.snapshot is None}
        copied = self._copied + (self._size * self.snapshot.progress if self.snapshot else 0)
        result |= {"logs": [piece.suffix for piece in pieces], "progress": copied / max(self._total, 1)}
        if not (self.snapshot or self._waiting):
            result |= {"last": True, "missed": self._missed}
        return Reply(result, [value for piece in pieces for value in piece.record.values()])

    def forget_removed(self) -> None:
        """Gives up the snapshot of a resource that has been removed, so that its memory is freed."""
        resource = self.snapshot and self.snapshot.resource
        if resource and self._namespace and self._is_missed(self._namespace, resource):
            self._end_snapshot()

    def close(self) -> None:
        self._end_snapshot()
        self._waiting.clear()

    def _take(self, snapshot: Snapshot) -> list[Piece]:
        pieces, cost = [], 0
        while cost < CHUNK:
            if (piece := snapshot.take()) is None:
                suffix, closing = snapshot.closing
                pieces.append(Piece(suffix, Draft.of({**closing, "receipts": self._receipts}), 0))
                self._end_snapshot()
                break
            pieces.append(piece)
            cost += piece.cost
        return pieces

    def _begin_next(self) -> Snapshot | None:
        while self._waiting and self.snapshot is None:
            namespace, resource, size = self._waiting.popleft()
            if self._is_missed(namespace, resource):
                self._copied += size
                continue
            self.snapshot = snapshot_of(resource, self._on_growth)
            self._namespace, self._size, self._is_announced = namespace, size, False
            own = (session for session in self._sessions if session.replies and session.namespace == namespace.name)
            self._receipts = _receipts(own, (resource.kind, resource.name))
        return self.snapshot

    def _end_snapshot(self) -> None:
        if self.snapshot is not None:
            self.snapshot.close()
        self.snapshot, self._receipts, self._copied, self._size = None, [], self._copied + self._size, 0

    def _is_missed(self, namespace: Namespace, resource: Resource) -> bool:
        if missed := namespace.resources.get((resource.kind, resource.name)) is not resource:
            self._missed.append((namespace.name, resource.kind, resource.name))
        return missed


def _receipts(sessions: Iterable[Session], resource: tuple[str, str] | None) -> list[Receipt]:
    """The results of the writes that clients may yet retry: those to one kind and name, or with None all."""
    return [
        (session.id, request_id, session.patience, reply.result)
        for session in sessions
        for request_id, reply in session.replies.items()
        if reply.written and resource in (None, reply.written)
    ]


def _bytes_of(resource: Resource) -> int:
    """A table is charged for its whole capacity, but only its items are copied."""
    if isinstance(resource, Table):
        return 0 if resource.storage is None else resource.storage.stored_bytes
    return resource.account.bytes
