"""Runs requests: at once where it can, else parked until their resource changes or their deadline passes.

The engine knows no verb and no kind of resource. `protocol/operations.py` says how to treat each request.
"""

from collections import deque
from collections.abc import Hashable
from typing import NamedTuple

from tensorbroker._errors import Error, Finished, Timeout, log, quote
from tensorbroker.core.effects import Answer, Removed, Upload
from tensorbroker.core.namespace import Namespace
from tensorbroker.core.resource import Context, Resource, Wait
from tensorbroker.core.wait_queues import AbsentWaits, Deadlines, WaitQueues, WaitStats
from tensorbroker.protocol import WAITING, Reply, Request, RequestEvent, RequestState, Session
from tensorbroker.wire import CHUNK

WAITING_ROOM = 64 << 20
"""The most bytes that parked writes hold beyond the memory limit. The rest drop their data, and are asked again."""


class _Parking(NamedTuple):
    """Where a request is parked, and the side in whose stats its wait counts."""

    wait_queues: WaitQueues
    resource: Resource | None = None
    side: WaitStats | None = None


class Engine:
    """The namespaces, and the open requests that are parked or ready to run. The loop's thread owns it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.namespaces: dict[str, Namespace] = {}
        self.waiting_bytes = 0
        self.missing = AbsentWaits()
        self.deadlines = Deadlines()
        self._ready: deque[Request] = deque()
        self._parked: dict[Request, _Parking] = {}
        self._changed_sides: set[WaitStats] = set()
        self._congested = WaitQueues()  # These reads wait for their clients to confirm earlier replies.

    def submit(self, request: Request, now: float) -> None:
        request.session.worked = True
        if request.session.admit(request):
            self._attempt(request, now)
            self._run(now)
        if request.state in WAITING:
            self._bound(request, now)

    def uploaded(self, request: Request, now: float) -> None:
        request.advance(RequestEvent.ARRIVE)
        self._attempt(request, now)
        self._run(now)
        if request.state in WAITING:
            self._bound(request, now)

    def fail(self, request: Request, error: Error, now: float) -> None:
        self._answer(request, Reply.of(error))
        self._run(now)

    def expire(self, now: float) -> None:
        for request in self.deadlines.overdue(now):
            self.fail(request, Timeout(self.explain(request, now)), now)

    def decongest(self, session: Session, now: float) -> None:
        if self._congested and not session.congested:
            self._retry(sorted(self._congested.waiting_for(session), key=lambda request: request.id))
            self._run(now)

    def interrupt(self, session: Session, now: float) -> None:
        """Drops the open requests of a client whose connection is gone."""
        for request in session.interrupt():
            self._release(request)
        self._run(now)

    def forget(self, session: Session, now: float) -> None:
        """Gives others what a client held, since it did not come back."""
        session.shed()
        if namespace := self.namespaces.get(session.namespace):
            for resource in namespace.resources.values():
                resource.forget(session, now)
                resource.readers.clients.discard(session)
                resource.writers.clients.discard(session)
            self._run(now)

    def is_held_up(self, request: Request) -> bool:
        return request.session.sequence_of(request)[0] in self._parked

    def explain(self, request: Request, now: float) -> str:
        request = request.session.sequence_of(request)[0]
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
            if context.notified:  # Parked requests go first, so that a client's next write queues behind them.
                requests = context.notified.popitem()[0].candidates()
            elif self._ready:
                requests = [self._ready.popleft()]
            else:
                break
            for request in requests:
                if request.state in WAITING:
                    self._attempt(request, now)
        while self._changed_sides:
            self._changed_sides.pop().update(now)

    def _attempt(self, request: Request, now: float) -> None:
        namespace, operation = self.namespace(request.session.namespace), request.operation
        try:
            if operation.finishes:
                self._finish(namespace)
                self._answer(request, Reply())
            elif operation.removes:
                self._remove(namespace, (request.kind, request.name) if request.name else None)
                self._answer(request, Reply())
            elif operation.bulky and request.session.congested:
                for read in request.session.open.values():  # All its parked reads move, so that they keep their order.
                    if read is request or (read.operation.bulky and read in self._parked):
                        self._park(read, request.session, _Parking(self._congested))
            elif resource := namespace.open(request, now):
                if namespace.absent:
                    self._retry(list(namespace.absent.waiting_for((request.kind, request.name))))
                self._serve(resource, request, now)
            elif operation.moot_if_absent:
                self._answer(request, Reply())
            elif namespace.finished:
                raise namespace.finished_error()
            else:
                self._await_creator(namespace, request, now)
        except Error as error:
            self._answer(request, Reply.of(error))
        except Exception as error:
            self._answer(request, Reply.of(fault(error, f"{request.kind}.{request.verb} failed")))
        if not (namespace.resources or namespace.absent or namespace.finished):
            del self.namespaces[namespace.name]

    def _serve(self, resource: Resource, request: Request, now: float) -> None:
        operation = request.operation
        if operation.write and not operation.frees:
            self.context.change_log.require_room(request, now)
        outcome = resource.handle(request, now)
        side = resource.writers if operation.write else resource.readers
        if isinstance(outcome, Reply):
            _count_reply(request, outcome, side, now)
            self._answer(request, outcome)
        elif isinstance(outcome, Wait):
            side.clients.add(request.session)
            watching = operation.watch_flag and request.args.get(operation.watch_flag)
            self._park(request, outcome.key, _Parking(resource.wait_queues, resource, None if watching else side))
            return
        else:
            self._unpark(request)
            if request.size > CHUNK and not request.reserved:
                self.context.budget.require(request.size, f"a value for {resource}")
                self.context.budget.charge(request.size)
                request.reserved = request.size
            request.advance(outcome)
            self.context.change_log.effects.append(Upload(request, again=outcome is RequestEvent.ASK_AGAIN))
        resource.notify()

    def _finish(self, namespace: Namespace) -> None:
        namespace.finished = True
        self.context.change_log.finished(namespace.name, True)
        for wait_queues in namespace.absent, *(resource.wait_queues for resource in namespace.resources.values()):
            self._retry(wait_queues.everyone())

    def _remove(self, namespace: Namespace, key: tuple[str, str] | None) -> None:
        """Deletes one resource, or with None resets the namespace."""
        resources = [resource for other, resource in namespace.resources.items() if key in (None, other)]
        for resource in resources:
            self._dislodge(resource)
        if key is None:
            namespace.finished = False
            self.context.change_log.finished(namespace.name, False)
        for resource in resources:
            namespace.remove(resource)
        self.context.change_log.effects.append(Removed(namespace.name, *(key or (None, ""))))

    def _dislodge(self, resource: Resource) -> None:
        """Fails a doomed resource's parked writes, so that none lands in its successor. Its reads wait on."""
        for parked in resource.wait_queues.everyone():
            if parked.operation.ordered:
                for write in reversed(parked.session.sequence_of(parked)):
                    self._answer(write, Reply.of(Finished(f"{resource} was removed while this write was waiting")))
            else:
                parked.advance(RequestEvent.ORPHAN)
                self._retry([parked])

    def _await_creator(self, namespace: Namespace, request: Request, now: float) -> None:
        key = request.kind, request.name
        self._park(request, key, _Parking(namespace.absent, side=self.missing.side((namespace.name, *key), now)))
        head, dormant = namespace.absent.head(key), RequestState.DORMANT
        if head is not None and head.state is dormant and request.state is not dormant:
            # The name is in use again. Retry the older reads, whose settings may create the resource.
            sleepers = [other for other in namespace.absent.waiting_for(key) if other.state is dormant]
            for sleeper in sleepers:
                sleeper.advance(RequestEvent.WAKE)
            self._retry(sleepers)

    def _retry(self, requests: list[Request]) -> None:
        for request in requests:
            self._unpark(request)
        self._ready += requests

    def _park(self, request: Request, key: Hashable, parking: _Parking) -> None:
        if request in self._parked and self._parked[request].wait_queues is not parking.wait_queues:
            self._unpark(request)
        parking.wait_queues.park(request, key)
        if request not in self._parked:
            self._parked[request] = parking
            self._count_waiting(parking.side, 1)

    def _unpark(self, request: Request) -> None:
        if parking := self._parked.pop(request, None):
            parking.wait_queues.remove(request)
            self._count_waiting(parking.side, -1)
            if parking.resource is not None:
                parking.resource.notify()

    def _count_waiting(self, side: WaitStats | None, change: int) -> None:
        if side is not None:
            side.waiting += change
            self._changed_sides.add(side)

    def _bound(self, request: Request, now: float) -> None:
        """Bounds the memory and the time of a request that is still waiting."""
        if request.reassembler and request.values and not (request.reserved or request.waiting_bytes):
            if self.waiting_bytes + request.reassembler.expected <= WAITING_ROOM:
                request.waiting_bytes = request.reassembler.expected
                self.waiting_bytes += request.waiting_bytes
            elif request.operation.ordered:
                request.values = None
                request.reassembler.discard()
        if request.deadline is not None:
            self.deadlines.add(request, request.deadline)
            self.expire(now)

    def _answer(self, request: Request, reply: Reply) -> None:
        self._release(request)
        if following := request.session.close(request, reply):
            self._ready.append(following)
        self.context.change_log.emit(Answer(request, reply))

    def _release(self, request: Request) -> None:
        request.advance(RequestEvent.CLOSE)
        self._unpark(request)
        if request.reserved:
            self.context.budget.charge(-request.reserved)
        self.waiting_bytes -= request.waiting_bytes
        request.reserved = request.waiting_bytes = 0
        request.values, request.reassembler = (), None


def fault(error: Exception, what: str) -> Error:
    """Logs an exception that is the broker's own fault, and returns the error for its client."""
    log.exception(what)
    return Error(f"the broker failed: {quote(error)}")


def _count_reply(request: Request, reply: Reply, side: WaitStats, now: float) -> None:
    """Counts a request that its resource has answered, in the stats of its side and of its client."""
    operation, session = request.operation, request.session
    if operation.polls:
        side.poll(now)
    elif (operation.write or operation.bulky) and (operation.served_if is None or operation.served_if(request.args)):
        side.serve(session, now)
        if operation.items is not None:
            count = session.produce if operation.write else session.items_out.add
            count(operation.items(request.args, reply.values), now)
