"""The I/O thread. It owns the sockets and the outbox; it never decodes a tensor or runs a user's code.

Other threads reach it only by appending to its inbox. So Ctrl-C cannot leave half a message on a socket, or the
outbox half changed, and finalizers can post from anywhere.
"""

import contextlib
import logging
import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from tensorbroker._errors import BY_NAME, Error, Unavailable
from tensorbroker.client import dialer
from tensorbroker.client.buffers import expect_large_blocks
from tensorbroker.client.condition import Condition
from tensorbroker.client.options import Options
from tensorbroker.client.registry import Registry
from tensorbroker.client.shm import SharedMemory
from tensorbroker.client.weights.subscription import Subscriptions
from tensorbroker.net import transport
from tensorbroker.net.waker import Waker
from tensorbroker.protocol.client_session import Call, ClientSession
from tensorbroker.protocol.heartbeat import GRACE, Heartbeat
from tensorbroker.protocol.server_session import REPLY_WINDOW
from tensorbroker.wire import header as headers
from tensorbroker.wire.header import Header
from tensorbroker.wire.limits import SMALL, Limits
from tensorbroker.wire.value import Frame

log = logging.getLogger("tensorbroker")

_OVERDUE = 0.05  # seconds between looks at a call whose deadline has passed
_NOTE_DELAY, _PRESSING_NOTE_DELAY = 0.02, 0.002  # a release or a confirmation waits this long for a message to ride on


class IoThread:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.heartbeat = Heartbeat(options.timeout, time.monotonic())
        self.shm = SharedMemory(options.shm, self._wake_for_release)
        self.session = ClientSession(self._send, self.shm)
        self.subscriptions = Subscriptions(self)
        self.epoch: str | None = None  # of the broker that last welcomed us
        self.refusal: Error | None = None  # why it did not
        self.changed = Condition()  # welcomed, refused or stopped
        self.stopped: Error | None = None
        self.will_report = False  # what subscribers have loaded
        self.registry = Registry(self.submit)
        self.backlog: dict[Callable[[int], None], None] = {}  # pipelines with writes to send before a call
        self.context: zmq.Context[Any] = zmq.Context()
        self.poller = zmq.Poller()
        self._id, self._attempt, self._session = secrets.token_hex(12), 0, None
        self._inbox: deque[Call | Callable[[], None]] = deque()
        self._timers: dict[Callable[[], None], float] = {}
        self._waker, self._rung = Waker(), False
        self._bell = self._waker.fileno()
        self._handshakes = dialer.HandshakeCheck(options)
        self._dealer: transport.Socket
        self._monitor: transport.Socket
        self._next_check = self._note_due = self._leave_by = math.inf
        self.thread = threading.Thread(target=self._run, name="tensorbroker-io", daemon=True)
        self.thread.start()

    def post(self, work: Call | Callable[[], None]) -> None:
        self._inbox.append(work)
        self.wake()

    def wake(self) -> None:
        if not self._rung:
            try:
                self._rung = True
                self._waker.wake()
            except BaseException:  # Ctrl-C
                self._rung = False
                raise

    def _wake_for_release(self) -> None:
        """Unless a note is due anyway, or this is the I/O thread, whose turn ends by looking."""
        if self._note_due == math.inf and threading.current_thread() is not self.thread:
            self.wake()

    def ring(self) -> None:
        """Wakes the thread even if an interrupt cut `wake` short."""
        self._waker.wake()

    def describe_silence(self) -> str:
        silence = self.heartbeat.silence(time.monotonic())
        digits = 1 if silence < 0.95 else 0
        return f"the broker at {self.options.address.url()} has not answered for {silence:.{digits}f} s"

    # Everything below runs on the I/O thread.

    def submit(self, call: Call) -> None:
        now = time.monotonic()
        if not self.session.calls:
            self.heartbeat.expect(now)
        self.session.submit(call, now)
        due = self.heartbeat.next_ping(waiting=True) if self.heartbeat.silent_since is None else now
        self._next_check = min(self._next_check, due, math.inf if call.deadline is None else call.deadline + _OVERDUE)

    def later(self, when: float, work: Callable[[], None]) -> None:
        self._timers[work] = when

    def report_loads(self) -> None:
        """What subscribers have loaded rides on the next message. A quiet client sends one for it, in a while."""
        self.will_report = True
        self._timers.setdefault(self._report_loads, time.monotonic() + self.heartbeat.lease / 15)

    def leave(self) -> None:
        """Says goodbye, which hands our leases to others at once, and ends the thread."""
        if self._leave_by == math.inf:
            self._leave_by = time.monotonic() + (GRACE if self.session.online else 0)
            if self.session.online:
                self.session.tell({"op": "bye"})

    def _run(self) -> None:
        reason = Error("the client is closed")
        expect_large_blocks()
        try:
            self.poller.register(self._bell, zmq.POLLIN)
            self._connect()
            while time.monotonic() < self._leave_by:
                self._turn()
        except Exception as error:
            log.exception("the I/O thread failed")
            reason = Error(f"the client's I/O thread failed: {error!r}")
        finally:
            self.stopped = reason
            for call in [*self.session.calls.values(), *list(self._inbox)]:
                if isinstance(call, Call):
                    call.finish(reason)
            self._inbox.clear()
            self.shm.end()
            self.session.calls.clear()
            self.subscriptions.clear()
            self.subscriptions.disconnect()
            self.context.destroy(linger=0)
            self._waker.close()
            self.changed.notify()

    def _turn(self) -> None:
        due = min(self._next_check, self._note_due, self._leave_by, time.monotonic() + 60, *self._timers.values())
        ready = dict(self.poller.poll(max(0, math.ceil((due - time.monotonic()) * 1000))))
        now = time.monotonic()  # before reading, so that a pause of our own is not taken for the broker's silence
        if self._bell in ready:
            self._waker.clear()
        self._rung = False
        if self._inbox:
            self._read_inbox()
        if self.subscriptions.socket in ready:
            self.subscriptions.read(now)
        if self._dealer in ready:
            self._read_replies(now)
        if self._monitor in ready:
            self._read_monitor()
        if now >= self._next_check:
            self._check(now)
        for work in [work for work, when in self._timers.items() if when <= now]:
            del self._timers[work]
            work()
        self._send_note(now)

    def _send_note(self, now: float) -> None:
        """Confirmations and releases ride on other messages, but the broker's memory must not wait long for one."""
        due, self._note_due = self._note_due, math.inf  # first, so that a release from now on wakes us
        if not (self.session.online and (self.session.unconfirmed >= 4 * SMALL or self.shm.has_releases)):
            return
        if now >= due:
            self.session.tell({"op": "note"})
        else:
            pressing = self.session.unconfirmed >= REPLY_WINDOW // 2
            self._note_due = min(due, now + (_PRESSING_NOTE_DELAY if pressing else _NOTE_DELAY))

    def _report_loads(self) -> None:
        self.will_report = False
        if self.session.loaded and self.session.online:
            self.session.tell({"op": "note"})

    def _read_inbox(self) -> None:
        for _ in range(len(self._inbox)):
            work = self._inbox.popleft()
            if not isinstance(work, Call):
                work()
            elif not (work.id or work.done):  # a caller who may have been interrupted posts it again
                for drain in list(self.backlog):
                    drain(work.overtakes)
                self.submit(work)

    def _read_replies(self, now: float) -> None:
        for _ in range(64):
            message = transport.receive(self._dealer)
            if message is None:
                return
            try:
                self._handle(headers.unpack(message[0].bytes), message[1:], now)
            except OSError as error:  # a segment would not map: the broker sends that reply again
                self.shm.fail(error)
                self._reconnect()
            except Error as error:
                self._refuse(error)

    def _read_monitor(self) -> None:
        while message := transport.receive(self._monitor):
            event = parse_monitor_message([frame.bytes for frame in message])["event"]
            if refusal := self._handshakes.note(event):
                self._refuse(refusal)
            if event != zmq.EVENT_HANDSHAKE_SUCCEEDED:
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
            self.heartbeat.heard(now)
            if op == "removed":
                self._forget(header["kind"], header["name"])
            elif "id" in header:
                self.session.receive(header, frames, now)
        elif "error" in header:
            raise BY_NAME.get(header["error"], Error)(header["message"])

    def _forget(self, kind: str | None, name: str) -> None:
        self.session.era += 1
        self.registry.forget(None if kind is None else (kind, name), self.session.era)
        if kind in (None, "weights"):
            self.subscriptions.clear(kind and name)

    def _connect(self) -> None:
        """Always on a fresh socket: a DEALER would deliver its old messages to whatever broker comes next."""
        self._attempt += 1
        self._dealer, self._monitor = dialer.dial(self.context, self.options, self._attempt, sndhwm=0)
        for source in self._dealer, self._monitor:
            self.poller.register(source, zmq.POLLIN)
        hello = dialer.hello(self.options, self._id, self._attempt, list(self.session.calls))
        self._send(headers.pack(hello), ())
        self._next_check = time.monotonic()
        self.heartbeat.ask(self._next_check)

    def _reconnect(self) -> None:
        if not self.session.online:
            time.sleep(0.25 if self.refusal else 0.05)  # something accepts connections, and drops them
        self.session.online = False
        self._handshakes.restart()
        self.shm.end()
        self.subscriptions.disconnect()
        self._dealer.disable_monitor()
        for source in self._dealer, self._monitor:
            self.poller.unregister(source)
            source.close()
        self._connect()

    def _welcome(self, welcome: Header, now: float) -> None:
        same_data = welcome["epoch"] == self.epoch
        forgotten = same_data and welcome["session"] != self._session
        self.heartbeat.lease = welcome["lease"]
        self.heartbeat.heard(now)
        self.session.limits = Limits.announced(welcome["limits"])
        self.shm.relayed = bool(welcome.get("relay"))
        if nonce := self.shm.begin(welcome["shm"]):
            self._send(headers.pack({"op": "prove", "nonce": nonce}), ())
        self.subscriptions.connect(self.options.address._replace(port=welcome["pub"]), welcome["epoch"])
        self.session.resume(forgotten, now)
        if not same_data:
            self.registry.reopen()
        self.epoch, self._session, self.refusal, self._next_check = welcome["epoch"], welcome["session"], None, now
        self.changed.notify()

    def _refuse(self, error: Error) -> None:
        self.refusal = error
        self._next_check = 0.0
        self.changed.notify()

    def _check(self, now: float) -> None:
        """Pings, and ends the calls that a silent broker cannot."""
        heartbeat, session = self.heartbeat, self.session
        if heartbeat.is_dead(now) or (self.refusal and not session.online and now - heartbeat.asked > 1):
            self._reconnect()
        silence, deadline = heartbeat.silence(now), math.inf
        for call in [call for call in session.calls.values() if not call.abandoned]:
            if self.refusal and not session.online:
                session.abandon(call, self.refusal)
            elif min(silence, now - call.since) > heartbeat.patience:
                session.abandon(call, Unavailable(self.describe_silence()))
            elif call.deadline is not None and call.deadline <= now and silence > GRACE:
                session.give_up(call, self.describe_silence())
            elif call.deadline is not None:
                deadline = min(deadline, call.deadline)
        if heartbeat.silent_since is None and (
            now >= heartbeat.next_ping(waiting=bool(session.calls)) or deadline <= now
        ):
            if heartbeat.wants_answer(now, waiting=bool(session.calls)):
                session.tell({"op": "ping"})
                heartbeat.ask(now)
            else:
                session.tell({"op": "note"})
        if self.shm.mappings is not None:
            self.shm.mappings.prune()
        answered = heartbeat.silent_since is None
        due = (
            heartbeat.next_ping(waiting=bool(session.calls))
            if answered
            else now + min(heartbeat.patience, heartbeat.lease, 1) / 4
        )
        self._next_check = min(due, max(deadline, now) + _OVERDUE)

    def _send(self, head: bytes, frames: Sequence[Frame]) -> None:
        with contextlib.suppress(zmq.Again):  # a failed handshake has ended this socket, as its monitor will tell
            transport.send(self._dealer, [head, *frames])
        self.heartbeat.sent(time.monotonic())
