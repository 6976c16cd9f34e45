"""The I/O thread. It owns the sockets and the session, and it never decodes a tensor or runs a user's code.

Other threads reach it only by appending to its inbox. So Ctrl-C cannot leave half a message on a socket, or the
session half changed, and finalizers can post from anywhere.
"""

import contextlib
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from tensorbroker._errors import BY_NAME, Error, Unavailable, log
from tensorbroker.client.buffers import expect_large_blocks
from tensorbroker.client.options import Options
from tensorbroker.client.registry import Registry
from tensorbroker.client.shm import SharedMemory
from tensorbroker.client.status import Status
from tensorbroker.client.sub_socket import SubSocket
from tensorbroker.net import transport
from tensorbroker.net.dialer import Dialer
from tensorbroker.net.waker import Waker
from tensorbroker.protocol import GRACE, NEW, REPLY_WINDOW, Call, ClientSession, revisions
from tensorbroker.wire import SMALL, Frame, Header, Limits, header as headers

_OVERDUE = 0.05  # Seconds between looks at a call whose deadline has passed.
_NOTE_DELAY, _PRESSING_NOTE_DELAY = 0.02, 0.002  # A release or a confirmation waits this long for a message to ride on.
_PROBE = 0.5  # Seconds that a call may be open before `probe` pings its broker.


class IoThread:
    """It starts connecting when it is made, and runs until `leave`."""

    def __init__(self, options: Options) -> None:
        self.status = Status(options)
        self.shm = SharedMemory(options.shm, self._wake_for_release)
        self.session = ClientSession(self._send, self.shm)
        self.registry = Registry(self.submit)
        self.backlog: dict[Callable[[int], None], None] = {}  # Each function sends writes that must precede a call.
        self._context: zmq.Context[Any] = zmq.Context()
        self._poller = zmq.Poller()
        self.sub_socket = SubSocket(self._context, self._poller, options)
        self._options, self._id, self._token = options, secrets.token_hex(12), None
        self._inbox: deque[Call | Callable[[], None]] = deque()
        self._timers: dict[Callable[[], None], float] = {}
        self._waker, self._woken = Waker(), False
        self._waker_descriptor = self._waker.fileno()
        self._next_check = self._note_due = self._leave_by = math.inf
        self._probed = 0.0
        self._dialer: Dialer
        self.thread = threading.Thread(target=self._run, name="tensorbroker-io", daemon=True)
        self.thread.start()

    def post(self, work: Call | Callable[[], None]) -> None:
        """Has the thread send a call, or run a function."""
        self._inbox.append(work)
        self._wake_once()

    def abandon(self, call: Call) -> None:
        self.post(lambda: self.session.abandon(call, Error("cancelled")))

    def wake(self) -> None:
        """Wakes the thread even if an interrupt cut `post` short."""
        self._waker.wake()

    def report_load(self, name: str, stamp: tuple[int, int]) -> None:
        """What a subscriber has loaded rides on the next message. A quiet client sends one for it, in a while."""
        self.session.loaded[name] = stamp
        if self._send_loads not in self._timers:
            self.post(self._schedule_loads)

    def probe(self) -> None:
        """Pings a broker that is slow to reply. The usual pings are too far apart to notice a frozen one soon."""
        if self.session.calls and (now := time.monotonic()) - self._probed > _PROBE:
            self._probed = now
            self.post(self._probe)

    def _wake_once(self) -> None:
        if not self._woken:
            try:
                self._woken = True
                self._waker.wake()
            except BaseException:  # Ctrl-C may have come before the wake.
                self._woken = False
                raise

    def _wake_for_release(self) -> None:
        """There is no need if a note is due anyway, or if this is the I/O thread, which looks as its turn ends."""
        if self._note_due == math.inf and threading.current_thread() is not self.thread:
            self._wake_once()

    # Everything below runs on the I/O thread.

    def submit(self, call: Call) -> None:
        now, status = time.monotonic(), self.status
        if not self.session.calls:
            status.expect(now)
        self.session.submit(call, now)
        due = status.next_ping(waiting=True) if status.silent_since is None else now
        self._next_check = min(self._next_check, due, math.inf if call.deadline is None else call.deadline + _OVERDUE)

    def later(self, when: float, work: Callable[[], None]) -> None:
        self._timers[work] = when

    def leave(self) -> None:
        """Says goodbye, which hands this client's queue items to others at once, and ends the thread."""
        if self._leave_by == math.inf:
            self._leave_by = time.monotonic() + (GRACE if self.session.online else 0)
            if self.session.online:
                self.session.tell({"op": "bye"})

    def _run(self) -> None:
        reason, options = Error("the client is closed"), self._options
        expect_large_blocks()
        try:
            self._poller.register(self._waker_descriptor, zmq.POLLIN)
            self._dialer = Dialer(self._context, self._poller, options.address, options.key, sndhwm=0)
            self._say_hello()
            while time.monotonic() < self._leave_by:
                self._turn()
        except Exception as error:
            log.exception("the I/O thread failed")
            reason = Error(f"the client's I/O thread failed: {error!r}")
        finally:
            self.status.stopped = reason
            for call in [*self.session.calls.values(), *list(self._inbox)]:
                if isinstance(call, Call):
                    call.finish(reason)
            self._inbox.clear()
            self.session.calls.clear()
            self._go_offline()
            self.registry.remove(None, "", self.session.removals)
            self._context.destroy(linger=0)
            self._waker.close()
            self.status.changed.notify()

    def _turn(self) -> None:
        due = min(self._next_check, self._note_due, self._leave_by, time.monotonic() + 60, *self._timers.values())
        ready = dict(self._poller.poll(max(0, math.ceil((due - time.monotonic()) * 1000))))
        now = time.monotonic()  # Taken before reading, so that a pause of this process is not the broker's silence.
        if self._waker_descriptor in ready:
            self._waker.clear()
        self._woken = False
        if self._inbox:
            self._read_inbox()
        if self.sub_socket.socket in ready:
            self.sub_socket.read(self.status.limits)
        if self._dialer.socket in ready:
            self._read_replies(now)
        if self._dialer.monitor in ready:
            self._read_monitor()
        if now >= self._next_check:
            self._check(now)
        for work in [work for work, when in self._timers.items() if when <= now]:
            del self._timers[work]
            work()
        self._send_note(now)

    def _read_inbox(self) -> None:
        for _ in range(len(self._inbox)):
            work = self._inbox.popleft()
            if not isinstance(work, Call):
                work()
            elif work.state is NEW:  # A caller who may have been interrupted posts a call twice.
                for send_writes in list(self.backlog):
                    send_writes(work.overtakes)
                self.submit(work)

    def _read_replies(self, now: float) -> None:
        for _ in range(64):
            message = transport.receive(self._dialer.socket)
            if message is None:
                return
            try:
                self._handle(headers.unpack(message[0].bytes), message[1:], now)
            except OSError as error:  # A segment would not map. The broker sends that reply again, on a new socket.
                self.shm.fail(error)
                self._reconnect()
            except Error as error:
                self._refuse(error)

    def _read_monitor(self) -> None:
        for connected, refusal in self._dialer.events():
            if refusal:
                self._refuse(refusal)
            if not connected:
                self._reconnect()

    def _handle(self, header: Header, frames: Sequence[Frame], now: float) -> None:
        op = header.get("op")
        if op == "welcome":
            self._welcome(header, now)
        elif op == "bye" or (op == "rejoin" and self._leave_by < math.inf):
            self._leave_by = now
        elif op == "rejoin":
            self._reconnect()
        elif self.session.online:
            self.status.heard(now)
            if op == "removed":
                self.session.removals += 1
                self.registry.remove(header["kind"], header["name"], self.session.removals)
            elif "id" in header:
                self.session.receive(header, frames, now)
        elif "error" in header:
            raise BY_NAME.get(header["error"], Error)(header["message"])

    def _say_hello(self) -> None:
        names = {"op": "hello", "client": self._id, "attempt": self._dialer.attempt, "open": list(self.session.calls)}
        self._send(headers.pack({**names, **self._options.introduction(), "revision": revisions.REVISION}), ())
        self._next_check = time.monotonic()
        self.status.ask(self._next_check)

    def _welcome(self, welcome: Header, now: float) -> None:
        status = self.status
        same_data = welcome["epoch"] == status.epoch
        status.heard(now)
        status.lease, status.relayed, status.online = welcome["lease"], bool(welcome.get("relay")), True
        status.limits = self.session.limits = Limits.announced(welcome["limits"])
        self.session.lacked = revisions.lacking(welcome)
        if nonce := self.shm.begin(welcome["shm"]):
            self._send(headers.pack({"op": "prove", "nonce": nonce}), ())
        self.sub_socket.connect(self._options.address._replace(port=welcome["pub"]), welcome["epoch"])
        self.session.resume(same_data and welcome["session"] != self._token, now)
        self.registry.connected(same_data)
        status.epoch, status.refusal, self._token, self._next_check = welcome["epoch"], None, welcome["session"], now
        status.changed.notify()

    def _go_offline(self) -> None:
        self.status.online = self.session.online = False
        self.shm.end()
        self.sub_socket.disconnect()
        self.registry.disconnected()

    def _reconnect(self) -> None:
        if not self.session.online:  # Something accepts connections and drops them, so this must not spin.
            time.sleep(0.25 if self.status.refusal else 0.05)
        self._go_offline()
        self._dialer.reconnect()
        self._say_hello()

    def _refuse(self, error: Error) -> None:
        self.status.refusal, self._next_check = error, 0.0
        self.status.changed.notify()

    def _check(self, now: float) -> None:
        """Pings, and ends the calls that a silent broker cannot."""
        status, session = self.status, self.session
        if status.is_dead(now) or (status.refusal and not session.online and now - status.asked > 1):
            self._reconnect()
        silence, deadline = status.silence(now), math.inf
        for call in [call for call in session.calls.values() if not call.done]:
            if status.refusal and not session.online:
                session.abandon(call, status.refusal)
            elif min(silence, now - call.since) > status.patience:
                session.abandon(call, Unavailable(status.describe_silence()))
            elif call.deadline is not None and call.deadline <= now and silence > GRACE:
                session.give_up(call, status.describe_silence())
            elif call.deadline is not None:
                deadline = min(deadline, call.deadline)
        waiting = bool(session.calls)
        if status.silent_since is None and (now >= status.next_ping(waiting=waiting) or deadline <= now):
            if status.wants_answer(now, waiting=waiting):
                self._ping(now)
            else:
                session.tell({"op": "note"})
        if self.shm.mappings is not None:
            self.shm.mappings.prune()
        answered = status.silent_since is None
        due = status.next_ping(waiting=waiting) if answered else now + min(status.patience, status.lease, 1) / 4
        self._next_check = min(due, max(deadline, now) + _OVERDUE)

    def _probe(self) -> None:
        oldest, now = next(iter(self.session.calls.values()), None), time.monotonic()
        if oldest and now - oldest.since > _PROBE and self.session.online and self.status.silent_since is None:
            self._ping(now)

    def _ping(self, now: float) -> None:
        self.session.tell({"op": "ping"})
        self.status.ask(now)

    def _send_note(self, now: float) -> None:
        """Confirmations and releases ride on other messages, but the broker's memory must not wait long for one."""
        due, self._note_due = self._note_due, math.inf  # This comes first, so that any later release wakes the thread.
        if not (self.session.online and (self.session.unconfirmed >= 4 * SMALL or self.shm.has_releases)):
            return
        if now >= due:
            self.session.tell({"op": "note"})
        else:
            pressing = self.session.unconfirmed >= REPLY_WINDOW // 2
            self._note_due = min(due, now + (_PRESSING_NOTE_DELAY if pressing else _NOTE_DELAY))

    def _schedule_loads(self) -> None:
        self._timers.setdefault(self._send_loads, time.monotonic() + self.status.lease / 15)

    def _send_loads(self) -> None:
        if self.session.loaded and self.session.online:
            self.session.tell({"op": "note"})

    def _send(self, head: bytes, frames: Sequence[Frame]) -> None:
        with contextlib.suppress(zmq.Again):  # A failed handshake has ended this socket, as its monitor will tell.
            transport.send(self._dialer.socket, [head, *frames])
        self.status.sent(time.monotonic())
