"""What the rules are given, what they give back, and the phrases that they share."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorbroker.core.namespace import Namespace
from tensorbroker.core.wait_queues import Pauses, WaitStats
from tensorbroker.monitor.connection_log import Departure, who
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol import Session

_ONE_OFF = 10  # A pause that came only once counts for at most so many leases, since it may have been a hang.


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

    def is_usual(self, seconds: float, pauses: Pauses, least: float) -> bool:
        """Whether a pause is at most twice as long as the earlier ones, if those were longer than `least`."""
        usual = max(pauses.second, min(pauses.longest, _ONE_OFF * self.lease))
        return usual > least and seconds <= 2 * usual

    def is_writing(self, writers: WaitStats, leases: float = 1) -> bool:
        """Whether they have written within so many leases, or are in a usual pause."""
        quiet, least = writers.quiet(self.now), leases * self.lease
        return quiet <= least or (bool(writers.clients) and self.is_usual(quiet, writers.pauses, least))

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
