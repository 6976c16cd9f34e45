"""One experiment's resources, by kind and name."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

from tensorbroker._errors import Invalid
from tensorbroker.core.budget import UPLOAD, Account
from tensorbroker.core.queue.queue import Queue
from tensorbroker.core.read_only import make_unnoticeable
from tensorbroker.core.replay.shard import new_table
from tensorbroker.core.resource import Context, Resource, Scope
from tensorbroker.core.store import Store
from tensorbroker.core.wait_queues import WaitQueues
from tensorbroker.core.weights import Weights
from tensorbroker.protocol import Request, RequestState, settings
from tensorbroker.wire import header

Kind = TypeVar("Kind", bound=Resource)
_CREATE: dict[str, Callable[..., Resource]] = {"replay": new_table, "queue": Queue, "store": Store, "weights": Weights}


@functools.lru_cache(maxsize=64)
def _passed(kind: str, data: bytes | None) -> settings.Settings:
    return {} if data is None else settings.checked(kind, header.loads(data, "the field 'settings'"))


class Namespace(Scope):
    """The resources that exist, and the requests that wait for someone to create theirs."""

    def __init__(self, name: str, context: Context) -> None:
        super().__init__(name, context)
        self.resources: dict[tuple[str, str], Resource] = {}
        self.absent = WaitQueues()
        self.uploads = Account(self.budget, "", UPLOAD)  # These bytes are reserved for values on their way in.
        self.last_used: float | None = None  # A client's request last came to it at this time.

    @property
    def bytes(self) -> int:
        return self.uploads.bytes + sum(resource.account.bytes for resource in self.resources.values())

    def tidy(self, kind: str, name: str) -> bool:
        """Removes a resource if it is vacant and nothing waits on it. Returns whether the namespace is then empty."""
        resource = self.resources.get((kind, name))
        if resource is not None and resource.vacant and not resource.wait_queues:
            self.remove(resource)
        return not (self.resources or self.absent or self.finished or self.uploads.bytes)

    def find(self, cls: type[Kind], name: str) -> Kind | None:
        return cast("Kind | None", self.resources.get((cls.kind, name)))

    def is_unused(self, request: Request) -> bool:
        """Whether a request's resource is there, has never held anything, and is known only to that client."""
        resource = self.resources.get((request.kind, request.name))
        others = resource.users - {request.session} if resource else ()
        return resource is not None and resource.is_new and not any(other.may_write for other in others)

    def open(self, request: Request, now: float) -> Resource | None:
        """A request's resource, created if its settings say how. Returns None if the request must wait for it."""
        data = request.args.get("settings")
        passed = _passed(request.kind, data)
        resource = self.resources.get((request.kind, request.name))
        if not request.session.may_write:
            make_unnoticeable(request, resource, passed)
        if resource is not None:
            if resource.wire_revision > request.session.wire_revision:
                raise Invalid(f"{resource} has settings that this client is too old for; upgrade its tensorbroker")
            if resource.accepted != [data]:
                resource.accept(passed)
                resource.accepted = [data]
        elif settings.creates(request.kind, passed) and not (passed and request.state is RequestState.DORMANT):
            if passed:
                self.context.change_log.require_room(request, now)
            resource = self.create(request.kind, request.name, passed, now)
        return resource

    def create(self, kind: str, name: str, passed: settings.Settings, now: float) -> Resource:
        chosen = settings.completed(kind, passed)
        if chosen:
            self.context.require_place()
        resource = self.resources[kind, name] = _CREATE[kind](name, chosen, self, now)
        if chosen:  # A resource with no settings has nothing to keep until it is written to.
            resource.occupy()
            self.context.change_log.defined(resource)
        return resource

    def remove(self, resource: Resource) -> None:
        del self.resources[resource.kind, resource.name]
        self.context.resources -= not resource.vacant
        self.context.change_log.removed(resource)
        for budget in self.budget, self.budget.whole:
            budget.starved.pop(resource, None)
        self.context.jammed.pop(resource, None)
        self.context.alarms.pop(resource, None)
        self.context.behind.pop(resource, None)
        for session in resource.users:
            session.used.discard((resource.kind, resource.name))
        resource.readers.clients.clear()
        resource.account.charge(-resource.account.bytes)
        resource.close()
