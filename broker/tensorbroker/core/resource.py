"""What tables, queues, stores and weights have in common, and what they may answer."""

import abc
import functools
from collections.abc import Callable, Generator, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from tensorbroker._errors import Finished, Invalid, quote
from tensorbroker.core.blocks import Allowance, Blocks, allowance
from tensorbroker.core.budget import Account, Budget
from tensorbroker.core.chores import Chores, Pause
from tensorbroker.core.effects import ChangeLog, EntryKey, Stored
from tensorbroker.core.quota import Quota, quota_for
from tensorbroker.core.removals import TICK, RemovalLog
from tensorbroker.core.wait_queues import WaitQueues, WaitStats
from tensorbroker.protocol import Reply, Request, RequestEvent, Session, Settings, revisions
from tensorbroker.protocol.settings import value_in
from tensorbroker.shm.counters import Counters
from tensorbroker.shm.offload import Patch, patch_at_once
from tensorbroker.wire import CHUNK, Limits, Value

_MOST_BEHIND = 32
_PAGE = 1000  # A page of `peek` has at most so many entries.


class Wait(NamedTuple):
    """The request cannot be served yet. It is parked with the others that wait for the same key."""

    key: Hashable


Steps = Generator[Pause | None, None, Reply]
"""The making of a large reply. Other requests are served wherever it yields."""

Outcome = Reply | Wait | RequestEvent | Steps
"""What a handler returns. The events `PULL` and `ASK_AGAIN` ask the client for more."""


@dataclass
class Context:
    """What all the resources of one broker share."""

    limits: Limits
    budget: Budget
    allocate: Callable[[Session, int, float], Value]  # This gives a reply's buffer, shared if the client can map it.
    clock_offset: float  # This is Unix time less the `now` that the core is given.
    change_log: ChangeLog["Resource"] = field(default_factory=ChangeLog)
    notified: dict["Resource", None] = field(default_factory=dict)  # Their parked requests may now be served.
    jammed: dict["Resource", Any] = field(default_factory=dict)  # They lack memory, and hold some that they may free.
    alarms: dict["Resource", float] = field(default_factory=dict)  # They are to be notified at these times.
    behind: dict["Resource", None] = field(default_factory=dict)  # They have put off some work, which `catch_up` does.
    patch: Patch = patch_at_once
    counters: Counters = field(default_factory=Counters)
    quotas: Mapping[str, int] = field(default_factory=dict)  # These are bytes, by pattern of namespaces.
    blocks: Blocks = field(init=False)  # These are of the namespaces with no quota.
    quota_waste: Allowance = field(init=False)  # The other namespaces have blocks of their own, and share this.
    recovering: bool = False  # A journal is being read.
    recovered: int = 0  # It brought back so many resources.
    chores: Chores = field(default_factory=Chores)
    removals: RemovalLog = field(default_factory=RemovalLog)
    resources: int = 0  # This leaves out the vacant ones.
    _origin: int = 0

    def __post_init__(self) -> None:
        self.blocks, self.quota_waste = Blocks(self.budget.limit), allowance(self.budget.limit)

    def tick_at(self, now: float) -> int:
        """The time in 32 ns ticks since 2020."""
        return int((now + self.clock_offset - 1_577_836_800) / TICK)

    def new_origin(self, now: float) -> int:
        """A tick that is never given again. Ids count on from it more slowly, so no later resource repeats one."""
        self._origin = max(self._origin + 1, self.tick_at(now))
        return self._origin

    def fall_behind(self, resource: "Resource") -> None:
        """Only a few resources may, since what they hold meanwhile is outside the budget."""
        self.behind[resource] = None
        if len(self.behind) > _MOST_BEHIND:
            next(iter(self.behind)).catch_up()

    def require_place(self) -> None:
        self.limits.check("resources", self.resources + 1, "tables, queues, stores and weights")

    def skip_origins(self, used: int) -> None:
        """The origins up to this one are taken, whatever the clock says now."""
        self._origin = max(self._origin, used)


class Scope:
    """The part of a namespace that its resources see: its memory, whether the run is finished, and its versions."""

    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context = name, context
        self.budget, self.blocks = context.budget, context.blocks
        self.quota = quota_for(name, context.quotas) if context.quotas else None
        if self.quota is not None:
            self.budget = Quota(self.quota, name, context.budget, enforced=not context.recovering)
            self.blocks = Blocks(self.quota, context.quota_waste)
        self.finished = False
        self.versions: dict[str, int] = {}
        self.followers: dict[str, list[Callable[[], None]]] = {}  # The weights of each name call these at a publish.

    def finished_error(self) -> Finished:
        cure = "for a new run, use another namespace or call reset()"
        return Finished(f"the run in namespace {quote(self.name)} is finished; {cure}")


class Resource(abc.ABC):
    """A name, its settings and its parked requests. A subclass serves each of its verbs in a method `on_<verb>`."""

    kind: ClassVar[str]
    schema: bytes | None = None  # Only a table has one, once its fields are fixed.
    tuple_names: bytes | None = None  # A table may have these beside its schema. The broker only keeps them.
    finished = False  # Only a queue can be finished by itself.

    def __init__(self, name: str, settings: Settings, namespace: Scope, now: float) -> None:
        self.name, self.settings, self.namespace = name, settings, namespace
        self.context, self.budget = namespace.context, namespace.budget
        self.created, self.wire_revision = now, revisions.needed_by(self.kind, settings)
        self.vacant = True  # It has neither settings nor data yet, and so lasts only while requests wait on it.
        self.accepted: list[bytes | None] = []  # The last request passed these settings, which need no second check.
        self.users: set[Session] = set()
        self.wait_queues = WaitQueues()
        self.readers, self.writers = WaitStats(now), WaitStats(now)
        self.account = Account(self.budget, str(self), self.kind)
        self.origin = self.context.new_origin(now)

    @property
    def structure(self) -> dict[str, bytes | None]:
        """The schema and any names, as fields of a header."""
        return {"schema": self.schema, "tuple_names": self.tuple_names} if self.tuple_names else {"schema": self.schema}

    def __str__(self) -> str:
        return f"{self.kind} {quote(self.name)}"

    @property
    def is_new(self) -> bool:
        """Whether it is certain that the resource has never held any data."""
        return False

    def occupy(self) -> None:
        """Makes the resource last, and count toward the limit."""
        if self.vacant:
            self.context.require_place()
            self.context.resources += 1
            self.vacant = False

    def handle(self, request: Request, now: float) -> Outcome:
        handler: Callable[[Request, float], Outcome] = getattr(self, _handler_name(request.verb))
        return handler(request, now)

    def on_open(self, request: Request, now: float) -> Outcome:
        return Reply({"settings": self.settings})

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
            if value != (has := value_in(self.kind, self.settings, setting)):
                raise Invalid(f"{self} has {setting}={quote(has)}, but this handle asks for {setting}={quote(value)}")

    def prepaid(self, request: Request) -> int:
        """The bytes of an upload for which the resource has room set aside already."""
        return 0

    def renumber(self, origin: int) -> None:
        """Takes a new origin, since a salvage may have lost some of what clients know by the old one."""
        self.origin = origin

    def catch_up(self) -> None:  # noqa: B027
        """Does the work that the resource has put off."""

    def forget(self, session: Session, now: float) -> None:  # noqa: B027
        """Takes back whatever a lost client held."""

    def restore(self, entries: Mapping[EntryKey, Stored], now: float) -> None:  # noqa: B027
        """Takes back the entries that the resource gave its change log in an earlier run."""

    def close(self) -> None:  # noqa: B027
        """Lets go of the resource's data as it is removed, whoever still refers to it."""

    def describe(self) -> dict[str, Any]:
        """What `tensorbroker inspect` shows of the resource, beyond its stats."""
        return {}

    def listing(self, start: int) -> Iterable[tuple[int, str, Value]]:
        """Each entry's cursor, label and value, from the cursor `start`."""
        return ()

    def peek(self, start: int, count: int) -> Reply:
        """A page of the resource from the cursor `start`, with the cursor of the next page."""
        labels, values, cursor, size = [], [], 0, 0
        for cursor, label, value in islice(self.listing(start), min(count, _PAGE)):  # noqa: B007
            labels.append(label)
            values.append(value)
            size += value.size
            if size >= CHUNK:
                break
        return Reply({"count": len(values), "next": cursor + 1, "labels": labels}, values)

    def notify(self) -> None:
        if self.wait_queues:
            self.context.notified[self] = None

    def notify_at(self, when: float) -> None:
        self.context.alarms[self] = min(when, self.context.alarms.get(self, when))

    def require_running(self) -> None:
        if self.namespace.finished:
            raise self.namespace.finished_error()


@functools.cache
def _handler_name(verb: str) -> str:
    """Python's cache of attributes keeps each string that it is asked for, so new ones would pin the heap."""
    return "on_" + verb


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
