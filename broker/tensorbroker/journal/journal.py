"""The change log on disk. It makes records of the core's changes, and holds replies until those are safe."""

import functools
import json
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorbroker._errors import LimitExceeded, Unavailable, log
from tensorbroker.core.effects import Announce, Answer, ChangeLog, Removed, Stored
from tensorbroker.core.removals import Removal
from tensorbroker.core.resource import Context, Resource
from tensorbroker.journal import clean_stop
from tensorbroker.journal.keyed import KeyedLog
from tensorbroker.journal.log import Receipts, Volume, Waiter
from tensorbroker.journal.recovery import FINISHED, GONE, REMOVED, Recovery
from tensorbroker.journal.repair import Remember, ResourceLog, new_log, reopen
from tensorbroker.journal.table import TableLog
from tensorbroker.journal.writer import MARGIN, DiskWriter, Fsync
from tensorbroker.protocol import Reply, Request

_DELETING = 8  # So many volumes are deleted at a time, so that other resources' writes pass between them.
_NOTHING = Stored(None, ())


class Journal(ChangeLog[Resource]):
    """Each resource's log, and the replies that wait for the disk. The loop's thread owns it."""

    keeps_values = True

    def __init__(self, path: Path, fsync: Fsync, wake: Callable[[], None]) -> None:
        """`wake` is called, on another thread, when there is news for the next `turn`."""
        super().__init__()
        self.path = path
        self._writer = DiskWriter(fsync, wake)
        self._own: KeyedLog  # This log says which runs are finished, and what has been deleted.
        self._logs: dict[tuple[str, str, str], ResourceLog] = {}
        self._changed: dict[ResourceLog, None] = {}  # The request in hand has changed these logs.
        self._removed: list[Volume] = []  # The request in hand has removed these volumes' resources.
        self._doomed: deque[Volume] = deque()  # These are marked as dead on disk, and wait their turn to be deleted.
        self._deleting = 0
        self._unsettled: set[str] = set()  # Replies about these namespaces' absent resources wait for the own log.
        self._announcement: Announce | None = None
        self._untidy: dict[ResourceLog, None] = {}
        self._busy: dict[Volume, None] = {}
        self._measured = -1.0  # The disk's free space was last measured at this time.
        self._measured_bytes = 0  # So many bytes had been submitted by then.

    def resume(self, recovery: Recovery, context: Context, remember: Remember, now: float) -> None:
        self._measure(now)
        clean_stop.forget(self.path)
        self._own, logs = reopen(recovery, self.path, self._writer, context, remember, now)
        self._logs = {_key(resource): found for resource, found in logs.items()}
        for found in self._own, *logs.values():
            self._touch(found, hold=True)
        self._hold_margin()

    @property
    def fault(self) -> str | None:
        """Why the journal cannot write, if it cannot. Any thread may ask."""
        if (failure := self._writer.failure) is not None:
            return self._describe(failure)
        return f"the journal cannot write to the disk at {self.path}: it is full" if self._writer.room <= 0 else None

    def require_room(self, request: Request, now: float) -> None:
        if now - self._measured > 0.01:
            self._measure(now)
        if request.operation.frees:
            if self._writer.spare <= 0 and self._writer.failure is None:
                raise LimitExceeded(
                    f"the disk is full: {self.path} has no room to record a removal; delete() makes room"
                )
            return
        size = sum(value.size + len(value.layout) for value in request.reassembler.values) if request.reassembler else 0
        if self._writer.failure is not None:
            raise LimitExceeded(f"{self._describe(self._writer.failure)}; nothing is written until it can")
        if size >= (room := self._writer.room):
            raise LimitExceeded(
                f"the disk is full: this write needs {size:,} bytes, and {self.path} has room for {max(room, 0):,}"
            )

    def of(self, resource: Resource) -> ResourceLog:
        found = self._logs.get(_key(resource)) or self._start_log(resource)
        self._changed[found] = None
        return found

    def defined(self, resource: Resource) -> None:
        if found := self._logs.get(_key(resource)):
            if isinstance(found, TableLog):
                found.redefine()
            found.log.begin()
        self._touch(found or self._start_log(resource), hold=True)

    def removed(self, resource: Resource) -> None:
        if (dead := self._logs.pop(_key(resource), None)) is not None:
            self._untidy.pop(dead, None)
            self._changed.pop(dead, None)
            self._own.store(REMOVED + dead.volume.path.name, _NOTHING)
            self._changed[self._own] = None
            self._removed.append(dead.volume)
            dead.abandon(resource.context.chores)

    def remember(self, removed: Removed, forgotten: Removal | None) -> None:
        self._own.store(GONE + json.dumps(removed.removal), Stored(removed.tick, ()))
        if forgotten is not None:
            self._own.drop([GONE + json.dumps(forgotten)])

    def finished(self, namespace: str, finished: bool) -> None:
        if finished:
            self._own.store(FINISHED + namespace, _NOTHING)
        else:
            self._own.drop([FINISHED + namespace])
        self._changed[self._own] = None

    def progressed(self, partial: Answer) -> None:
        request = partial.request
        self._commit(self._logs.get((request.session.namespace, request.kind, request.name)), partial)

    def emit(self, effect: Answer | Announce) -> None:
        if isinstance(effect, Announce):  # The version's record is written with the publisher's answer, which is next.
            self._announcement = effect
            return
        request, reply = effect
        namespace = request.session.namespace
        found = self._logs.get((namespace, request.kind, request.name), self._own)
        if request.operation.finishes or request.operation.removes:
            # Even a removal that found nothing needs its receipt, since a retry might find something to remove.
            found = self._own
            self._changed[found] = None
        if found is self._own and found in self._changed:
            self._unsettled.add(namespace)
        self._commit(found, effect)
        effects: list[Answer | Announce] = [self._announcement, effect] if self._announcement else [effect]
        self._announcement = None
        # A reply that holds up no others still waits for its own record, which bounds the backlog.
        volume = found.volume
        job = volume.needed if request.operation.holds_others else volume.lane.submitted
        if (job > volume.lane.done or volume.waiting) and (found is not self._own or namespace in self._unsettled):
            reply.held = True
            volume.waiting += ((job, held) for held in effects)
            self._busy[volume] = None
        else:
            self.effects += effects

    def turn(self) -> None:
        """Ends a turn of the loop."""
        self._collect()
        self._commit(None, None)
        for found in list(self._untidy):
            if found.volume.lane.submitted - found.volume.lane.done < 1024 and not found.tidy():
                del self._untidy[found]
            self._busy[found.volume] = None
        self._writer.wake()

    def _collect(self) -> None:
        """Lets out the effects whose records are written, and fails the writes that a faulty disk holds up."""
        failure = None
        for volume in list(self._busy):
            error, done, waiting = volume.lane.error, volume.lane.done, volume.waiting
            volume.waiting = []
            for job, waiter in waiting:
                if job <= done or (error is not None and not callable(waiter)):
                    self._release(waiter, None if job <= done else error)
                else:
                    volume.waiting.append((job, waiter))
            failure = failure or error
            if done == volume.lane.submitted and not error and not volume.waiting:
                del self._busy[volume]
                if volume is self._own.volume:
                    self._unsettled.clear()
        if bool(failure) != bool(self._writer.failure):
            log.warning("%s", self._describe(failure) if failure else "the journal can write again")
        self._writer.failure = failure

    def tick(self, now: float) -> None:
        self._measure(now)
        self._hold_margin()
        for found in *self._logs.values(), self._own:
            if self._writer.room > 0 and found.save_state():
                self._touch(found, hold=False)

    def stats(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "fsync": self._writer.fsync,
            "bytes": sum(each.size for found in (self._own, *self._logs.values()) for each in found.logs),
            "pending_bytes": self._writer.submitted_bytes - self._writer.written_bytes,
            "room_bytes": max(self._writer.room, 0),
            "error": self.fault,
        }

    def close(self) -> None:
        self._commit(None, None)
        logs, ends = [*self._logs.values(), self._own], []
        for found in logs:
            while found.save_state():
                pass
            ends += [each.close() for each in found.logs]
        self._writer.close()
        if not any(found.volume.lane.jobs for found in logs):
            clean_stop.write(self.path, ends, self._writer.durable)
        self._collect()

    def _commit(self, target: ResourceLog | None, answer: Answer | None) -> None:
        """Writes what has changed. The record of a write carries its result, for a retry to find after a crash."""
        for found in self._changed:
            receipts: Receipts = {}
            hold = True
            if found is target and answer is not None:
                hold = answer.request.operation.holds_others
                if answer.request.operation.write:
                    receipts[answer.request.session, answer.request.id] = answer.reply.result
            if not receipts and self._writer.submitted_bytes > self._measured_bytes + MARGIN // 8:
                self._measure(self._measured)  # Acknowledgements ask for no room, yet must not run past the margin.
            if found is self._own:
                receipts |= (receipt for volume in self._removed for receipt in volume.open_receipts().items())
            found.commit(receipts)
            self._touch(found, hold=hold)
        self._changed.clear()
        if self._removed:
            self._own.log.sync()
            self._after(self._own.volume, functools.partial(self._doom, self._removed))
            self._removed = []

    def _doom(self, volumes: list[Volume]) -> None:
        """The broker's own log marks a volume as dead from before its deletion starts until that ends."""
        for volume in volumes:
            if volume.lane.error:  # It may be waiting for the very room that it takes.
                self._delete(volume)
            else:
                self._doomed.append(volume)
        self._delete_next()

    def _delete_next(self) -> None:
        while self._doomed and self._deleting < _DELETING:
            self._delete(self._doomed.popleft())

    def _delete(self, volume: Volume) -> None:
        def forget() -> None:
            self._own.drop([REMOVED + volume.path.name])
            self._changed[self._own] = None
            self._deleting -= 1
            self._delete_next()

        self._deleting += 1
        volume.destroy()
        self._after(volume, forget)

    def _release(self, waiter: Waiter, error: OSError | None) -> None:
        if callable(waiter):
            waiter()
            return
        if isinstance(waiter, Answer):
            waiter.reply.held = False
            if error is not None and waiter.request.operation.write and "error" not in waiter.reply.result:
                why = f"{self._describe(error)}; the write is in memory, and lasts only if it can again"
                waiter.reply.result = Reply.of(Unavailable(why)).result
        self.effects.append(waiter)

    def _after(self, volume: Volume, action: Callable[[], None]) -> None:
        volume.waiting.append((volume.lane.submitted, action))
        self._busy[volume] = None

    def _touch(self, found: ResourceLog, *, hold: bool) -> None:
        if hold:
            found.volume.needed = found.volume.lane.submitted
        self._untidy[found] = self._busy[found.volume] = None

    def _start_log(self, resource: Resource) -> ResourceLog:
        found = self._logs[_key(resource)] = new_log(self.path, self._writer, resource)
        return found

    def _measure(self, now: float) -> None:
        self._writer.measure(self.path)
        self._measured, self._measured_bytes = now, self._writer.submitted_bytes

    def _hold_margin(self) -> None:
        if not self._writer.holds_margin and self._writer.spare > MARGIN:
            self._own.volume.do(functools.partial(self._writer.hold_margin, self.path))

    def _describe(self, error: OSError) -> str:
        return f"the journal cannot write to the disk at {self.path}: {error.strerror}"


def _key(resource: Resource) -> tuple[str, str, str]:
    return resource.namespace.name, resource.kind, resource.name
