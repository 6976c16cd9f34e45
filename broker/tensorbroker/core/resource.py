"""What tables, queues, stores and weights have in common, and what they may answer."""

import abc
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.budget import Budget
from tensorbroker.core.change_log import ChangeLog, EntryKey, Stored
from tensorbroker.core.wait_queues import WaitQueues
from tensorbroker.core.wait_stats import WaitStats
from tensorbroker.protocol.server_session import Reply, Request, Session
from tensorbroker.protocol.settings import Settings
from tensorbroker.wire.limits import Limits
from tensorbroker.wire.value import Value

if TYPE_CHECKING:
    from tensorbroker.core.namespace import Namespace


class Wait(NamedTuple):
    """The request cannot be served yet, and is parked in this line."""

    line: Hashable


class Pull:
    """The request could be served, but its values have not been sent yet."""


class Again:
    """The request must be sent again, whole: it refers to something that the broker does not hold."""


Outcome = Reply | Wait | Pull | Again


@dataclass
class Context:
    """What all the resources of one broker share."""

    limits: Limits
    budget: Budget
    allocate: Callable[[Session, int, float], Value]  # a buffer for a reply, in shared memory if the client can map it
    clock_offset: float  # Unix time less the `now` that the core is given
    change_log: ChangeLog = field(default_factory=ChangeLog)
    notified: dict["Resource", None] = field(default_factory=dict)  # their parked requests may now be served
    starved: dict["Resource", None] = field(default_factory=dict)  # they wait for memory that others hold
    resources: int = 0
    _stamp: int = 0

    def stamp(self, now: float) -> int:
        """Time in 32 ns ticks since 2020. Ids count on from here, more slowly, so no later resource repeats one."""
        self._stamp = max(self._stamp + 1, int((now + self.clock_offset - 1_577_836_800) / 32e-9))
        return self._stamp

    def skip_origins(self, used: int) -> None:
        """An earlier run has used the stamps up to this one, whatever the clock says now."""
        self._stamp = max(self._stamp, used)


class Resource(abc.ABC):
    kind: ClassVar[str]

    def __init__(self, name: str, settings: Settings, namespace: "Namespace", now: float) -> None:
        self.name, self.settings, self.namespace = name, settings, namespace
        self.context = namespace.context
        self.created = now
        self.wait_queues = WaitQueues()
        self.readers, self.writers = WaitStats(now), WaitStats(now)
        self.bytes = 0  # its share of the memory limit
        self.origin = self.context.stamp(now)

    def __str__(self) -> str:
        return f"{self.kind} {quote(self.name)}"

    @abc.abstractmethod
    def handle(self, request: Request, now: float) -> Outcome: ...

    @abc.abstractmethod
    def explain(self, request: Request, now: float) -> str:
        """What a parked request is waiting for, in a sentence."""

    @abc.abstractmethod
    def stats(self, now: float) -> dict[str, Any]: ...

    def candidates(self) -> list[Request]:
        """The parked requests to try again, now that something has changed."""
        return self.wait_queues.heads()

    def accept(self, passed: Settings) -> None:
        """Raises unless the settings that a client passed are this resource's."""
        for setting, value in passed.items():
            if value != self.settings[setting]:
                has = quote(self.settings[setting])
                raise Invalid(f"{self} has {setting}={has}, but this handle asks for {setting}={quote(value)}")

    def forget(self, session: Session, now: float) -> None:  # noqa: B027
        """Takes back whatever a lost client held."""

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:  # noqa: B027
        """Takes back the entries that it had given the recorder, in an earlier run."""

    def notify(self) -> None:
        if self.wait_queues:
            self.context.notified[self] = None

    def charge(self, size: int) -> None:
        """Takes bytes from the memory limit, or with a negative size returns them."""
        self.bytes += size
        if size < 0:
            self.context.budget.give(-size)
        else:
            self.context.budget.take(size)

    def require_running(self) -> None:
        if self.namespace.finished:
            raise self.namespace.over()


def declared(request: Request, count: int, *, trees: bool = True) -> Sequence[Value]:
    """The layouts and sizes of a request's values, whether or not their bytes have arrived."""
    values = request.reassembler.values if request.reassembler else ()
    if len(values) != count:
        raise Invalid(f"{request.kind}.{request.verb} takes {count:,} values, but the message has {len(values):,}")
    if trees and not all(value.layout for value in values):
        raise Invalid("a value has no layout")
    return values


def ago(then: float | None, now: float, what: str) -> str:
    return f"no {what} yet" if then is None else f"last {what} {now - then:.0f} s ago"
