"""The I/O thread's clock: when to ping, and when to end the calls that a silent or distant broker cannot."""

import math
import time

from tensorbroker._errors import Unavailable
from tensorbroker.client.status import Status
from tensorbroker.protocol import GRACE, QUEUED, Call, ClientSession

_OVERDUE = 0.05  # Seconds between looks at a call whose deadline has passed.
_PROBE = 0.5  # Seconds that a call may be open before `probe` pings its broker.
_STALL = 0.25  # Background writes that have not moved for so many seconds, while the broker answers, are parked.


class Watchdog:
    """The I/O thread owns it. Any thread may call `wants_probe`."""

    def __init__(self, status: Status, session: ClientSession) -> None:
        self.due = math.inf  # The next `check` must come by then.
        self._status, self._session = status, session
        self._probed = 0.0
        self._turned = time.monotonic(), time.time()

    def watch(self, call: Call, now: float) -> None:
        status = self._status
        due = status.next_ping(waiting=True) if status.silent_since is None else now
        if call.state is QUEUED:
            due = min(due, now + _STALL)
        self.due = min(self.due, due, math.inf if call.deadline is None else call.deadline + _OVERDUE)

    def note_turn(self, now: float) -> None:
        """Notices that this process was frozen. Only the wall clock runs while a whole machine sleeps."""
        (steady, wall), self._turned = self._turned, (now, time.time())
        if (pause := max(now - steady, self._turned[1] - wall)) > self._status.lease:
            for call in self._session.sent():
                call.paused += pause

    def pong(self, now: float) -> None:
        pings, window = self._status.pings, self._session.window
        if pings and pings.popleft() - window.moved >= _STALL and window.holds_writes:
            window.stalled = True
            self._session.send_held(now)

    def check(self, now: float) -> None:
        status, session = self._status, self._session
        deadline = self._end_hopeless(now)
        if session.window.holds_writes and not session.window.stalled:  # A ping will tell whether they are parked.
            deadline = min(deadline, session.window.moved + _STALL)
        waiting = bool(session.calls)
        if status.silent_since is None and (now >= status.next_ping(waiting=waiting) or deadline <= now):
            if status.wants_answer(now, waiting=waiting):
                self._ping(now)
            else:
                session.tell({"op": "note"})
        answered = status.silent_since is None
        due = status.next_ping(waiting=waiting) if answered else now + min(status.patience, status.lease, 1) / 4
        self.due = min(due, max(deadline, now) + _OVERDUE)

    def wants_probe(self) -> bool:
        """The usual pings are too far apart for a shard that has frozen to be noticed soon."""
        if wanted := bool(self._session.calls) and (now := time.monotonic()) - self._probed > _PROBE:
            self._probed = now
        return wanted

    def probe(self) -> None:
        oldest, now = next(iter(self._session.calls.values()), None), time.monotonic()
        if oldest and now - oldest.since > _PROBE and self._session.online and self._status.silent_since is None:
            self._ping(now)

    def describe_backlog(self) -> str:
        count, limit = len(self._session.calls), self._session.window.limit
        return f"this client has {count:,} requests open, and parked_requests is {limit:,}"

    def _end_hopeless(self, now: float) -> float:
        """Returns the earliest deadline among the calls that are left."""
        status, session, deadline = self._status, self._session, math.inf
        silence = status.silence(now)
        for call in [call for call in session.calls.values() if not call.done]:
            if status.refusal and not session.online:
                session.abandon(call, status.refusal)
            elif min(silence, now - call.since) > status.patience:
                session.abandon(call, Unavailable(status.describe_silence()))
            elif call.deadline is None:
                continue
            elif call.deadline <= now and (why := self._why_hopeless(call, call.deadline, now)):
                session.give_up(call, why)
            else:
                deadline = min(deadline, call.deadline)
        return deadline

    def _why_hopeless(self, call: Call, deadline: float, now: float) -> str | None:
        """Why a call whose deadline has passed cannot wait for the broker to say so, if it cannot."""
        status = self._status
        if status.silence(now) > GRACE or (status.lag(now) > GRACE and not (call.result or call.pulled)):
            return status.describe_silence()
        return self.describe_backlog() if call.state is QUEUED and now > deadline + GRACE else None

    def _ping(self, now: float) -> None:
        self._session.tell({"op": "ping"})
        self._status.ask(now)
        self._status.pings.append(now)
