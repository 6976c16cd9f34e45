"""Who has come and who has gone, for the stats and for the log."""

import logging
import math
from collections import OrderedDict
from typing import Any, NamedTuple

from tensorbroker._errors import log, quote
from tensorbroker.protocol import Session

REASONS = {
    "closed": "said goodbye",
    "crashed": "crashed",
    "disconnected": "lost its connection without a goodbye",
    "silent": "was not heard for a lease",
    "revoked": "had its key revoked",
    "reconnected": "replaced its connection",
}

_REMEMBERED, _LONGEST_ERROR = 1000, 100
_BURST, _PERIOD = 10, 60.0  # At most so many lines are logged in so many seconds, and the rest are counted.


class Departure(NamedTuple):
    name: str
    namespace: str
    host: str
    pid: int
    key_name: str | None
    items_in: int
    items_out: int
    connected_seconds: float
    reason: str
    error: str | None  # It crashed with an exception of this type.
    at: float
    worked: bool  # The client used a resource, and did not only ask about the broker.


def who(client: Session | Departure) -> str:
    return f"{quote(client.name)} (pid {client.pid} on {quote(client.host)})"


def how(reason: str, error: str | None) -> str:
    """How a client left, as the rest of a sentence about it."""
    return REASONS[reason] if error is None else f"crashed with {quote(error)}"


class ConnectionLog:
    """The clients that are connected, the latest that left, and their totals. The loop's thread owns it."""

    def __init__(self) -> None:
        self.present: dict[Session, None] = {}  # The earliest client is first.
        self.departed: OrderedDict[str, Departure] = OrderedDict()  # The keys are client ids, and the latest is last.
        self._connections = 0
        self._departures = dict.fromkeys(REASONS, 0)
        self._bytes_in = self._bytes_out = 0  # The totals are these plus the present clients' own counts.
        self._period, self._lines = -math.inf, 0

    def join(self, session: Session, now: float) -> None:
        self.present[session], session.joined = None, now
        self._connections += 1
        self._carry(session, -1)
        earlier = self.departed.pop(session.id, None)
        if earlier is not None and earlier.worked:
            self._announce(logging.INFO, session, f"is back after {now - earlier.at:.0f} s", now)
        else:
            _log(logging.DEBUG, session, "connected")

    def leave(self, session: Session, reason: str, now: float) -> None:
        del self.present[session]
        error = session.crash[:_LONGEST_ERROR] if session.crash else None
        reason = "crashed" if error else reason
        self._departures[reason] += 1
        self._carry(session, 1)
        orderly = reason in ("closed", "reconnected")
        if session.worked and not orderly:
            self._announce(logging.WARNING, session, how(reason, error), now)
        else:
            _log(logging.DEBUG, session, how(reason, error))
        # A script that polls the stats must not flush the list.
        if reason == "reconnected" or (orderly and not session.worked):
            return
        identity = session.name, session.namespace, session.host, session.pid, session.key_name
        record = session.items_in.total, session.items_out.total, now - session.joined
        self.departed[session.id] = Departure(*identity, *record, reason, error, now, session.worked)
        if len(self.departed) > _REMEMBERED:
            self.departed.popitem(last=False)

    def tick(self, now: float) -> None:
        if self._lines and now - self._period >= _PERIOD:
            if self._lines > _BURST:
                log.warning("%s more clients were lost or came back; the stats list them", f"{self._lines - _BURST:,}")
            self._lines = 0

    def stats(self, now: float) -> dict[str, Any]:
        ins, outs = [session.bytes_in for session in self.present], [session.bytes_out for session in self.present]
        return {
            "connections": self._connections,
            "departures": dict(self._departures),
            "bytes_in": self._bytes_in + sum(meter.total for meter in ins),
            "bytes_in_rate": sum(meter.rate(now) for meter in ins),
            "bytes_out": self._bytes_out + sum(meter.total for meter in outs),
            "bytes_out_rate": sum(meter.rate(now) for meter in outs),
            "clients": len(self.present),
        }

    def _carry(self, session: Session, sign: int) -> None:
        self._bytes_in += sign * session.bytes_in.total
        self._bytes_out += sign * session.bytes_out.total

    def _announce(self, level: int, session: Session, event: str, now: float) -> None:
        if not self._lines:
            self._period = now
        self._lines += 1
        _log(level if self._lines <= _BURST else logging.DEBUG, session, event)


def _log(level: int, session: Session, event: str) -> None:
    if log.isEnabledFor(level):
        log.log(level, "client %s of namespace %s %s", who(session), quote(session.namespace), event)
