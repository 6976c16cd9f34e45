"""Runs requests: at once where it can, else parked until their resource changes or their deadline passes."""

import logging
from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from tensorbroker._errors import Error, Finished, Timeout, quote
from tensorbroker.core.change_log import Answer, Removed, Upload
from tensorbroker.core.deadlines import Deadlines
from tensorbroker.core.namespace import Namespace
from tensorbroker.core.resource import Again, Context, Resource, Wait
from tensorbroker.core.wait_queues import WaitQueues
from tensorbroker.core.wait_stats import AbsentWaits, WaitStats
from tensorbroker.protocol.server_session import Reply, Request, Session
from tensorbroker.wire.limits import CHUNK

log = logging.getLogger("tensorbroker")

WAITING_ROOM = 64 << 20
"""The most bytes that parked writes hold beyond the memory limit. The rest drop their data, and are asked again."""


class _Spot(NamedTuple):
    """Where a request is parked, and whose waiting that counts as."""

    wait_queues: WaitQueues
    resource: Resource | None = None
    side: WaitStats | None = None


class Engine:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.namespaces: dict[str, Namespace] = {}
        self.waiting_bytes = 0
        self.missing = AbsentWaits()
        self._ready: deque[Request] = deque()
        self._parked: dict[Request, _Spot] = {}
        self._unsettled: set[WaitStats] = set()
        self._congested = WaitQueues()  # reads whose client has yet to confirm what it was sent
        self._deadlines = Deadlines()

    @property
    def next_deadline(self) -> float:
        return self._deadlines.next

    def submit(self, request: Request, now: float) -> None:
        request.session.worked = True
        if request.session.admit(request):
            self._attempt(request, now)
            self._run(now)
        self._hold(request, now)

    def uploaded(self, request: Request, now: float) -> None:
        request.uploading = request.again = False
        self._attempt(request, now)
        self._run(now)
        self._hold(request, now)

    def fail(self, request: Request, error: Error, now: float) -> None:
        self._answer(request, Reply.of(error))
        self._run(now)

    def expire(self, now: float) -> None:
        for request in self._deadlines.overdue(now):
            self.fail(request, Timeout(self.explain(request, now)), now)

    def decongest(self, session: Session, now: float) -> None:
        if self._congested and not session.congested:
            self._retry(sorted(self._congested.line(session), key=lambda request: request.id))
            self._run(now)

    def interrupt(self, session: Session, now: float) -> None:
        """A client's connection is gone, and its open requests with it."""
        for request in session.interrupt():
            self._release(request)
        self._run(now)

    def forget(self, session: Session, now: float) -> None:
        """A client did not come back: others get what it held."""
        session.shed()
        if namespace := self.namespaces.get(session.namespace):
            for resource in namespace.resources.values():
                resource.forget(session, now)
                resource.readers.clients.discard(session)
                resource.writers.clients.discard(session)
            self._run(now)

    def is_held_up(self, request: Request) -> bool:
        return request.session.stream_of(request)[0] in self._parked

    def explain(self, request: Request, now: float) -> str:
        request = request.session.stream_of(request)[0]
        wait_queues, resource, _ = self._parked.get(request, (None, None, None))
        if resource is not None:
            return resource.explain(request, now)
        if wait_queues is self._congested:
            return "this client has yet to read the replies that it was sent"
        if wait_queues is None:
            return f"a value of {request.size:,} bytes is still on its way to {request.kind} {quote(request.name)}"
        return (
            f"nobody has created {request.kind} {quote(request.name)} in namespace {quote(request.session.namespace)}; "
            "pass capacity= or max_bytes= to create it"
        )

    def namespace(self, name: str) -> Namespace:
        if name not in self.namespaces:
            self.namespaces[name] = Namespace(name, self.context)
        return self.namespaces[name]

    def _run(self, now: float) -> None:
        context = self.context
        while True:
            if context.budget.freed:
                context.budget.freed = False
                context.notified.update(context.starved)
                context.starved.clear()
            if context.notified:  # before the ready ones, so that a client's next write joins the end of the line
                requests = context.notified.popitem()[0].candidates()
            elif self._ready:
                requests = [self._ready.popleft()]
            else:
                break
            for request in requests:
                if request.session.open.get(request.id) is request:
                    self._attempt(request, now)
        while self._unsettled:
            self._unsettled.pop().update(now)

    def _attempt(self, request: Request, now: float) -> None:
        namespace = self.namespace(request.session.namespace)
        try:
            if request.verb == "finish":
                self._finish(namespace)
                self._answer(request, Reply())
            elif request.verb in ("reset", "delete"):
                self._remove(namespace, (request.kind, request.name) if request.name else None)
                self._answer(request, Reply())
            elif request.operation.bulky and request.session.congested:
                for read in request.session.open.values():  # all of them, so that they come back in their order
                    if read is request or (read.operation.bulky and read in self._parked):
                        self._park(read, request.session, _Spot(self._congested))
            elif resource := namespace.open(request, now):
                if namespace.absent:
                    self._retry(list(namespace.absent.line((request.kind, request.name))))
                self._serve(resource, request, now)
            elif request.verb in ("settle", "update"):  # its items went with the resource
                self._answer(request, Reply())
            elif namespace.finished:
                raise namespace.over()
            else:
                self._await_creator(namespace, request, now)
        except Error as error:
            self._answer(request, Reply.of(error))
        except Exception as error:
            log.exception("%s.%s failed", request.kind, request.verb)
            self._answer(request, Reply.of(Error(f"the broker failed: {quote(error)}")))
        if not (namespace.resources or namespace.absent or namespace.finished):
            del self.namespaces[namespace.name]

    def _serve(self, resource: Resource, request: Request, now: float) -> None:
        if request.operation.write and request.verb != "remove":
            self.context.change_log.require_room(request, now)
        outcome = resource.handle(request, now)
        side = resource.writers if request.operation.write else resource.readers
        if isinstance(outcome, Wait):
            side.clients.add(request.session)
            watching = request.verb == "fetch" and request.args.get("notice")  # a relay does, whether or not any waits
            self._park(request, outcome.line, _Spot(resource.wait_queues, resource, None if watching else side))
            return
        if isinstance(outcome, Reply):
            if _is_service(request):
                side.serve(request.session, now)
                _count_items(request, outcome, now)
            elif request.verb == "weigh":
                side.poll(now)
            self._answer(request, outcome)
        else:
            self._unpark(request)
            request.again = isinstance(outcome, Again)
            if request.size > CHUNK and not request.reserved:
                self.context.budget.require(request.size, f"a value for {resource}")
                self.context.budget.take(request.size)
                request.reserved = request.size
            request.uploading = True
            self.context.change_log.effects.append(Upload(request, request.again))
        resource.notify()

    def _finish(self, namespace: Namespace) -> None:
        namespace.finished = True
        self.context.change_log.finished(namespace)
        for wait_queues in namespace.absent, *(resource.wait_queues for resource in namespace.resources.values()):
            self._retry(wait_queues.everyone())

    def _remove(self, namespace: Namespace, key: tuple[str, str] | None) -> None:
        """Deletes one resource, or with None resets the namespace."""
        resources = [resource for other, resource in namespace.resources.items() if key in (None, other)]
        for resource in resources:
            self._dislodge(resource)
        if key is None:
            namespace.finished = False
            self.context.change_log.finished(namespace)
        for resource in resources:
            namespace.remove(resource)
        self.context.change_log.effects.append(Removed(namespace.name, *(key or (None, ""))))

    def _dislodge(self, resource: Resource) -> None:
        """Writes that wait for a doomed resource fail, so that none spills into its successor. Reads wait for that."""
        for parked in resource.wait_queues.everyone():
            if parked.operation.ordered:
                for write in reversed(parked.session.stream_of(parked)):
                    self._answer(write, Reply.of(Finished(f"{resource} was removed while this write was waiting")))
            else:
                parked.dormant = True
                self._retry([parked])

    def _await_creator(self, namespace: Namespace, request: Request, now: float) -> None:
        key = request.kind, request.name
        self._park(request, key, _Spot(namespace.absent, side=self.missing.side((namespace.name, *key), now)))
        head = namespace.absent.head(key)
        if head is not None and head.dormant and not request.dormant:  # it is wanted again, and they may know how
            sleepers = [other for other in namespace.absent.line(key) if other.dormant]
            for sleeper in sleepers:
                sleeper.dormant = False
            self._retry(sleepers)

    def _retry(self, requests: list[Request]) -> None:
        for request in requests:
            self._unpark(request)
        self._ready += requests

    def _park(self, request: Request, key: Hashable, spot: _Spot) -> None:
        if request in self._parked and self._parked[request].wait_queues is not spot.wait_queues:
            self._unpark(request)
        spot.wait_queues.park(request, key)
        if request not in self._parked:
            self._parked[request] = spot
            self._count_waiting(spot.side, 1)

    def _unpark(self, request: Request) -> None:
        if spot := self._parked.pop(request, None):
            spot.wait_queues.remove(request)
            self._count_waiting(spot.side, -1)
            if spot.resource is not None:
                spot.resource.notify()

    def _count_waiting(self, side: WaitStats | None, change: int) -> None:
        if side is not None:
            side.waiting += change
            self._unsettled.add(side)

    def _hold(self, request: Request, now: float) -> None:
        """Bounds the memory and the time of a request that is still waiting."""
        if request.session.open.get(request.id) is not request or request.uploading:
            return
        if request.reassembler and request.values and not (request.reserved or request.waiting_bytes):
            if self.waiting_bytes + request.reassembler.expected <= WAITING_ROOM:
                request.waiting_bytes = request.reassembler.expected
                self.waiting_bytes += request.waiting_bytes
            elif request.operation.ordered:
                request.values = None
                request.reassembler.discard()
        if request.deadline is not None:
            self._deadlines.add(request, request.deadline)
            self.expire(now)

    def _answer(self, request: Request, reply: Reply) -> None:
        self._release(request)
        if following := request.session.close(request, reply):
            self._ready.append(following)
        self.context.change_log.emit(Answer(request, reply))

    def _release(self, request: Request) -> None:
        self._unpark(request)
        if request.reserved:
            self.context.budget.give(request.reserved)
        self.waiting_bytes -= request.waiting_bytes
        request.reserved = request.waiting_bytes = 0
        request.values, request.reassembler = (), None


def _is_service(request: Request) -> bool:
    """Whether answering it moves its side along. Those whom a shard holds go on drawing nothing."""
    if request.verb == "draw":
        return bool(request.args["count"] or request.args["charge"])
    return request.operation.write or request.operation.bulky


def _count_items(request: Request, reply: Reply, now: float) -> None:
    match request.kind, request.verb:
        case "replay", "insert":
            request.session.produce(request.args["count"], now)
        case "replay", "sample" | "draw":
            request.session.items_out.add(request.args["count"], now)
        case "queue", "put":
            request.session.produce(1, now)
        case "queue", "get":
            request.session.items_out.add(len(reply.values), now)
