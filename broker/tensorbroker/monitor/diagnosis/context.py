"""What the rules are given, what they give back, and the phrases that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorbroker.core.namespace import Namespace
from tensorbroker.monitor.connection_log import Departure, who
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol import Session


class Finding(NamedTuple):
    code: str
    message: str
    namespace: str | None = None
    kind: str | None = None
    name: str | None = None


class RuleContext(NamedTuple):
    """One namespace, with its part of the stats."""

    namespace: Namespace
    figures: Figures
    sessions: Sequence[Session]
    departed: Sequence[Departure]
    lease: float
    now: float

    def is_stalled(self, side: Figures) -> bool:
        """A side that was never served gets longer, since the processes on the other side may still be starting."""
        return bool(side["stalled"] > (self.lease if side["idle"] is None else self.lease / 3))

    def is_producing(self, session: Session) -> bool:
        return session.items_in.last is not None and self.now - session.items_in.last < self.lease / 3


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.{int(seconds < 10)}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.0f} h"


def size(count: float) -> str:
    power = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**power:,.1f} {' kMGT'[power]}B" if power else f"{count:.0f} bytes"


def several(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def last(side: Figures, event: str) -> str:
    idle = side["idle"]
    return f"there has been no {event} yet" if idle is None else f"the last {event} was {duration(idle)} ago"


def name_clients(clients: Sequence[Session] | Sequence[Departure]) -> str:
    """Names the first few clients, and counts the rest."""
    names = ", ".join(who(client) for client in clients[:3])
    return names if len(clients) <= 3 else f"{names} and {len(clients) - 3:,} more"
