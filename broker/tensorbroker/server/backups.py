"""The backups under way, one for each client that takes one, and the bound on the memory that they hold.

A backup takes nothing from the memory limit, so no write is ever refused or held up for its sake. It may use what is
free, and a little more. If the data needs that, the backup fails.
"""

from dataclasses import dataclass

from tensorbroker._errors import Error, Invalid, LimitExceeded, fresh, log, quote
from tensorbroker.core.engine import Engine
from tensorbroker.journal.backup import Backup
from tensorbroker.protocol import Reply, Session
from tensorbroker.server.sessions import Sessions

ROOM = 64 << 20
"""The most bytes that all backups together hold beyond the memory limit."""


@dataclass
class _Transfer:
    backup: Backup
    seen: float  # Its client was connected at this time.
    number: int = -1
    outcome: Reply | Error | None = None  # This is the part with that number, or why there will be no more.


class Backups:
    """The loop's thread owns them."""

    def __init__(self, engine: Engine, sessions: Sessions) -> None:
        self._engine, self._sessions = engine, sessions
        self._transfers: dict[Session, _Transfer] = {}

    def part(self, session: Session, number: int, now: float) -> Reply:
        """Part 0 begins a backup. The latest part may be asked for again, since a reconnection may lose its reply."""
        if number == 0:
            self._end(session)
            backup = Backup(self._engine, self._sessions.by_id.values(), session.may_see, self._bound_memory, now)
            self._transfers[session] = _Transfer(backup, now)
        if (transfer := self._transfers.get(session)) is None:
            raise Invalid("the broker has lost this backup: it has restarted, or this client was away for a lease")
        if isinstance(transfer.outcome, Error):
            raise fresh(transfer.outcome)
        if number == transfer.number + 1:
            try:
                transfer.number, transfer.outcome = number, transfer.backup.next_part()
            except Exception:
                self._end(session)  # Some records may have been lost with this part.
                raise
        if number != transfer.number or transfer.outcome is None:
            raise Invalid(f"this backup has come to part {transfer.number:,}, so there is no part {number:,}")
        return transfer.outcome

    def tick(self, now: float) -> None:
        for session, transfer in list(self._transfers.items()):
            if session.route is not None:
                transfer.seen = now
            if session.dismissed or now - transfer.seen > self._sessions.lease:
                self._end(session)
            else:
                transfer.backup.forget_removed()
        self._bound_memory()

    def _end(self, session: Session) -> None:
        if transfer := self._transfers.pop(session, None):
            transfer.backup.close()

    def _bound_memory(self) -> None:
        """Fails the backups that hold the most, until the rest fit."""
        budget = self._engine.context.budget
        while sum(each.backup.held for each in self._transfers.values()) > ROOM + max(budget.free, 0):
            transfer = max(self._transfers.values(), key=lambda each: each.backup.held)
            snapshot = transfer.backup.snapshot
            assert snapshot is not None and snapshot.resource is not None
            resource = snapshot.resource
            transfer.outcome = LimitExceeded(
                f"{resource} of namespace {quote(resource.namespace.name)} changes faster than this backup copies it, "
                f"and max_memory {budget.limit:,} has no room for the {transfer.backup.held:,} bytes that the backup "
                "would have to keep; take it over a faster link or to a faster disk, or when less is written"
            )
            transfer.backup.close()
            log.warning("a backup has failed: %s", transfer.outcome)
