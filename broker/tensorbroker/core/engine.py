"""Runs requests: at once where it can, else parked until their resource changes or their deadline passes.

The engine knows no verb and no kind of resource. `protocol/operations.py` says how to treat each request.
"""

import itertools
from collections import deque
from collections.abc import Callable

from tensorbroker._errors import Error, Finished, Timeout, log, quote
from tensorbroker.core.chores import Chore
from tensorbroker.core.effects import Answer, Removed, Upload
from tensorbroker.core.namespace import Namespace
from tensorbroker.core.parking import Parking, Place, count_reply
from tensorbroker.core.quota import Quota
from tensorbroker.core.removals import Removal
from tensorbroker.core.resource import Context, Resource, Steps, Wait
from tensorbroker.core.wait_queues import AbsentWaits, Deadlines, WaitQueues, WaitStats
from tensorbroker.core.waiting_room import WaitingRoom
from tensorbroker.protocol import REPLY_WINDOW, WAITING, Reply, Request, RequestEvent, RequestState, Session
from tensorbroker.wire import CHUNK

_AT_ONCE = 128  # One turn of the loop retries, or times out, about so many requests.


class Engine:
    """The namespaces, and the open requests that are parked or ready to run. The loop's thread owns it."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.namespaces: dict[str, Namespace] = {}
        self.missing = AbsentWaits()
        self.deadlines = Deadlines()
        self._ready: deque[Request] = deque()
        self._candidates: deque[Request] = deque()  # These are parked on a resource that has changed.
        self._behind = False  # Some of those were left to the next turn.
        self._parked, self._waiting_room = Parking(), WaitingRoom()
        self._under_way: dict[Request, Steps | None] = {}  # These are being uploaded, or answered in steps.
        self._unused: set[tuple[str, str, str]] = set()  # These resources, and their namespaces, may hold nothing.
        self._congested = WaitQueues()  # These reads wait for their clients to confirm earlier replies.

    @property
    def busy(self) -> bool:
        """Whether there is work for the next `turn`."""
        return self._behind or bool(self.context.chores)

    @property
    def waiting_bytes(self) -> int:
        return self._waiting_room.bytes

    @property
    def next_due(self) -> float:
        alarms = self.context.alarms
        return min(self.deadlines.next, *alarms.values()) if alarms else self.deadlines.next

    def turn(self, now: float) -> None:
        """Goes on with the work that was too long for one turn of the loop, and ends the waits that are overdue."""
        alarms = self.context.alarms
        if alarms and min(alarms.values()) <= now:
            for resource in [resource for resource, when in alarms.items() if when <= now]:
                del alarms[resource]
                resource.notify()
            self._run(now)
        if self.busy:
            self._behind = False
            self.context.chores.step()
            self._run(now)
        self.expire(now)

    def submit(self, request: Request, now: float, send: Callable[[float], None] | None = None) -> None:
        """`send` is called between a read and the writes that it may have made room for, so that it awaits none."""
        request.session.worked = True
        if request.session.admit(request):
            self._attempt(request, now)
            if send and request.operation.bulky:
                send(now)
            self._run(now)
        if request.state in WAITING:
            self._bound(request, now)

    def uploaded(self, request: Request, now: float) -> None:
        request.advance(RequestEvent.ARRIVE)
        del self._under_way[request]
        self._attempt(request, now)
        self._run(now)
        if request.state in WAITING:
            self._bound(request, now)

    def reconsider(self, request: Request, now: float) -> None:
        """Tries a parked request again, since its client has changed what it asks."""
        if request in self._parked and self._parked[request].resource is not None:
            self._attempt(request, now)
            self._run(now)

    def fail(self, request: Request, error: Error, now: float) -> None:
        self._answer(request, Reply.of(error))
        self._run(now)

    def expire(self, now: float) -> None:
        for request in itertools.islice(self.deadlines.overdue(now), _AT_ONCE):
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
            while session.used:
                resource = namespace.resources[session.used.pop()]
                resource.forget(session, now)
                resource.users.discard(session)
                resource.readers.leave(session)
                resource.writers.leave(session)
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
        if request.state is RequestState.WORKING:
            return f"{request.kind} {quote(request.name)} is still making this large reply"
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

    def end_recovery(self) -> None:
        """A namespace that is over its quota keeps its data, lest it stop the broker, and can only shrink."""
        self.context.recovering, self.context.recovered = False, self.context.resources
        self.context.budget.fix_credit()
        for budget in (namespace.budget for namespace in self.namespaces.values()):
            if isinstance(budget, Quota):
                budget.enforce()
                if budget.used > budget.limit:
                    log.warning("the journal has brought back %s bytes, more than %s", f"{budget.used:,}", budget)

    def _run(self, now: float) -> None:
        """Tries the requests that may now be served. If there are many, it leaves the rest to `turn`."""
        context, attempts = self.context, 0
        while not self._behind:
            if context.budget.freed:
                context.budget.freed = False
                context.notified.update(context.budget.starved)
                context.budget.starved.clear()
            if context.notified and not self._candidates:
                self._candidates += context.notified.popitem()[0].candidates()
            elif requests := self._candidates or self._ready:  # Parked requests go before a client's next write.
                if (request := requests.popleft()).state in WAITING:
                    self._attempt(request, now)
                attempts += 1
                self._behind = attempts >= _AT_ONCE
            else:
                break
        if self._parked.changed_sides:
            self._parked.update_stats(now)
        while self._unused:
            name, *key = self._unused.pop()
            if name in self.namespaces and self.namespaces[name].tidy(*key):
                del self.namespaces[name]

    def _attempt(self, request: Request, now: float) -> None:
        session, operation, resource = request.session, request.operation, None
        namespace = self.namespaces.get(session.namespace) or self.namespace(session.namespace)
        namespace.last_used = now
        try:
            if operation.finishes:
                self._finish(namespace)
                self._answer(request, Reply())
            elif operation.only_unused and not namespace.is_unused(request):
                self._answer(request, Reply({"spared": True}))
            elif operation.removes:
                self._remove(namespace, (request.kind, request.name) if request.name else None, now)
                self._answer(request, Reply())
            elif operation.bulky and session.unconfirmed >= REPLY_WINDOW:
                for read in session.open.values():  # All its parked reads move, so that they keep their order.
                    if read is request or (read.operation.bulky and read in self._parked):
                        self._parked.park(read, session, Place(self._congested))
            elif request.args.get("continues") and self._is_severed(namespace, request):
                raise Finished(f"{request.kind} {quote(request.name)} was removed in the middle of this write")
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
        except Exception as error:
            self._refuse(request, error)
        if resource is None or resource.vacant:
            self._unused.add((namespace.name, request.kind, request.name))

    def _is_severed(self, namespace: Namespace, request: Request) -> bool:
        """Whether the earlier parts of a write went to a resource that has since been removed."""
        resource, session = namespace.resources.get((request.kind, request.name)), request.session
        is_first = resource is None or session not in resource.writers.clients
        return is_first and self.context.removals.latest(namespace.name, request.kind, request.name) > session.welcomed

    def _serve(self, resource: Resource, request: Request, now: float) -> None:
        session, operation = request.session, request.operation
        if operation.write:
            self.context.change_log.require_room(request, now)
        if session not in resource.users:
            resource.users.add(session)
            session.used.add((request.kind, request.name))
        applied = request.applied
        outcome = resource.handle(request, now)
        side = resource.writers if operation.write else resource.readers
        if request.applied > applied and not isinstance(outcome, Reply):
            self.context.change_log.progressed(Answer(request, session.note_progress(request)))
            side.serve(session, now)
            resource.notify()
        if isinstance(outcome, Reply):
            count_reply(request, outcome, side, now)
            self._answer(request, outcome)
        elif isinstance(outcome, Wait):
            if resource.vacant and not resource.wait_queues:  # Its waits must add up, though it goes between them.
                side = resource.readers = self.missing.side((session.namespace, request.kind, request.name), now)
            side.clients.add(session)
            watching = operation.watch_flag and request.args.get(operation.watch_flag)
            self._parked.park(request, outcome.key, Place(resource.wait_queues, resource, None if watching else side))
            return
        elif isinstance(outcome, RequestEvent):
            self._ask_for_values(resource, request, outcome)
        else:
            self._unpark(request)
            request.advance(RequestEvent.WORK)
            self._under_way[request] = outcome
            self.context.chores.start(self._work(request, outcome, side, now))
        resource.notify()

    def _ask_for_values(self, resource: Resource, request: Request, event: RequestEvent) -> None:
        self._unpark(request)
        if request.size > CHUNK and not request.reserved:
            size = max(request.size - resource.prepaid(request), 0)
            resource.budget.require(size, f"a value for {resource}")
            self.namespaces[request.session.namespace].uploads.charge(size)
            request.reserved = size
        request.advance(event)
        self._under_way[request] = None
        self.context.change_log.effects.append(Upload(request, again=event is RequestEvent.ASK_AGAIN))

    def _work(self, request: Request, steps: Steps, side: WaitStats, now: float) -> Chore:
        try:
            while self._under_way.get(request) is steps:
                yield next(steps)
        except StopIteration as done:
            count_reply(request, done.value, side, now)
            self._answer(request, done.value)
        except Exception as error:
            self._refuse(request, error)

    def _finish(self, namespace: Namespace) -> None:
        namespace.finished = True
        self.context.change_log.finished(namespace.name, True)
        for wait_queues in namespace.absent, *(resource.wait_queues for resource in namespace.resources.values()):
            self._retry(wait_queues.everyone())

    def _remove(self, namespace: Namespace, key: tuple[str, str] | None, now: float) -> None:
        """Deletes one resource, or with None resets the namespace."""
        context, keys = self.context, namespace.resources if key is None else namespace.resources.keys() & {key}
        resources = [namespace.resources[each] for each in keys]
        for request in [parked for resource in resources for parked in resource.wait_queues.everyone()]:
            self._dislodge(request)
        for request in [*self._under_way, *(ready for ready in self._ready if ready.operation.ordered)]:
            doomed = request.session.namespace == namespace.name and key in (None, (request.kind, request.name))
            if doomed and request.state is not RequestState.CLOSED:
                self._dislodge(request)
        if key is None:
            namespace.finished = False
            context.change_log.finished(namespace.name, False)
        for resource in resources:
            namespace.remove(resource)
        context.chores.dispose(dict(enumerate(resources)), lambda _: 1 << 17)
        removed = Removed(Removal(namespace.name, *(key or (None, ""))), context.new_origin(now))
        context.change_log.remember(removed, context.removals.add(*removed))
        context.change_log.effects.append(removed)

    def _dislodge(self, request: Request) -> None:
        """Fails a write to a doomed resource, with those behind it, lest they land in its successor. A read waits."""
        if request.operation.ordered:
            error = Finished(f"{request.kind} {quote(request.name)} was removed while this write was waiting")
            for write in reversed(request.session.sequence_of(request)):
                self._answer(write, Reply.of(error))
        elif not request.operation.moot_if_absent:
            request.advance(RequestEvent.ORPHAN)
            self._under_way.pop(request, None)
            self._retry([request])

    def _await_creator(self, namespace: Namespace, request: Request, now: float) -> None:
        key = request.kind, request.name
        self._parked.park(request, key, Place(namespace.absent, side=self.missing.side((namespace.name, *key), now)))
        head, dormant = namespace.absent.head(key), RequestState.DORMANT
        if head is not None and head.state is dormant and request.state is not dormant and request.session.may_write:
            # The name is in use again. Retry the older reads, whose settings may create the resource.
            sleepers = [other for other in namespace.absent.waiting_for(key) if other.state is dormant]
            for sleeper in sleepers:
                sleeper.advance(RequestEvent.WAKE)
            self._retry(sleepers)

    def _retry(self, requests: list[Request]) -> None:
        for request in requests:
            self._unpark(request)
        self._ready += requests

    def _unpark(self, request: Request) -> None:
        place = self._parked.unpark(request)
        if place and (place.resource is None or place.resource.vacant):
            self._unused.add((request.session.namespace, request.kind, request.name))

    def _bound(self, request: Request, now: float) -> None:
        """Bounds the memory and the time of a request that is still waiting."""
        if request.reassembler and request.values and not (request.reserved or request.waiting_bytes):
            namespace = self.namespaces.get(request.session.namespace)
            fits = self._waiting_room.enter(
                request, request.reassembler.expected, namespace.quota if namespace else None
            )
            if not fits and request.operation.ordered and not request.applied:  # Only one in each queue has begun.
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

    def _refuse(self, request: Request, error: Exception) -> None:
        known = error if isinstance(error, Error) else fault(error, f"{request.kind}.{request.verb} failed")
        self._answer(request, Reply.of(known))

    def _release(self, request: Request) -> None:
        request.advance(RequestEvent.CLOSE)
        if request in self._parked:
            self._unpark(request)
        if self._under_way:
            self._under_way.pop(request, None)
        if request.reserved:
            self.namespaces[request.session.namespace].uploads.charge(-request.reserved)
            self._unused.add((request.session.namespace, request.kind, request.name))
            request.reserved = 0
        if request.waiting_bytes:
            self._waiting_room.leave(request)
        request.values, request.reassembler, request.plan = (), None, None


def fault(error: Exception, what: str) -> Error:
    """Logs an exception that is the broker's own fault, and returns the error for its client."""
    log.exception(what)
    return Error(f"the broker failed: {quote(error)}")
