"""One experiment's resources, by kind and name."""

import functools

from tensorbroker._errors import Finished, quote
from tensorbroker.core.publish_times import PublishTimes
from tensorbroker.core.queue import Queue
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Context, Resource
from tensorbroker.core.store import Store
from tensorbroker.core.wait_queues import WaitQueues
from tensorbroker.core.weights import Weights
from tensorbroker.protocol import settings
from tensorbroker.protocol.server_session import Request
from tensorbroker.wire import header

_CLASSES: dict[str, type[Resource]] = {"replay": Table, "queue": Queue, "store": Store, "weights": Weights}


@functools.lru_cache(maxsize=64)
def _passed(kind: str, data: bytes | None) -> settings.Settings:
    return {} if data is None else settings.checked(kind, header.loads(data, "the field 'settings'"))


class Namespace:
    def __init__(self, name: str, context: Context) -> None:
        self.name, self.context = name, context
        self.finished = False
        self.resources: dict[tuple[str, str], Resource] = {}
        self.absent = WaitQueues()  # requests that wait for someone to create their resource
        self.versions: dict[str, PublishTimes] = {}  # of each weights
        self._followers: dict[str, list[Queue]] = {}  # the queues that count lag against each weights

    def open(self, request: Request, now: float) -> Resource | None:
        """A request's resource, created if its settings say how. None if it must wait for the creator."""
        passed = _passed(request.kind, request.args.get("settings"))
        resource = self.resources.get((request.kind, request.name))
        if resource is not None:
            resource.accept(passed)
        elif settings.creates(request.kind, passed) and not (request.dormant and passed):
            resource = self.create(request.kind, request.name, settings.completed(request.kind, passed), now)
        return resource

    def declare(self, kind: str, name: str, passed: settings.Settings, now: float) -> None:
        """Creates a resource, or checks the one that the journal brought back."""
        if (resource := self.resources.get((kind, name))) is not None:
            resource.accept(passed)
        else:
            self.create(kind, name, settings.completed(kind, passed), now)

    def over(self) -> Finished:
        cure = "for a new run, use another namespace or call reset()"
        return Finished(f"the run in namespace {quote(self.name)} is finished; {cure}")

    def create(self, kind: str, name: str, chosen: settings.Settings, now: float) -> Resource:
        self.context.limits.check("resources", self.context.resources + 1, "tables, queues, stores and weights")
        resource = self.resources[kind, name] = _CLASSES[kind](name, chosen, self, now)
        self.context.resources += 1
        if isinstance(resource, Queue) and chosen["max_lag"] is not None:
            self._followers.setdefault(chosen["weights"], []).append(resource)
        if chosen:  # stores and weights need no defining
            self.context.change_log.defined(resource)
        return resource

    def remove(self, resource: Resource) -> None:
        del self.resources[resource.kind, resource.name]
        self.context.resources -= 1
        self.context.change_log.removed(resource)
        self.context.starved.pop(resource, None)
        resource.charge(-resource.bytes)
        if isinstance(resource, Weights):
            self.versions.pop(resource.name, None)
        if isinstance(resource, Table):  # one that filled faster than the clock ticks
            self.context.skip_origins(resource.origin + resource.inserted)
        if isinstance(resource, Queue) and resource.settings["max_lag"] is not None:
            self._followers[resource.settings["weights"]].remove(resource)

    def weights(self, name: str) -> Weights | None:
        found = self.resources.get(("weights", name))
        return found if isinstance(found, Weights) else None

    def published(self, name: str) -> None:
        if (weights := self.weights(name)) and weights.publishes.last is not None:
            self.versions.setdefault(name, PublishTimes()).add(weights.version, weights.publishes.last)
        for queue in self._followers.get(name, ()):
            queue.drop_stale()
