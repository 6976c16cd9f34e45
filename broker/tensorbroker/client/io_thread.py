"""The I/O thread. It owns the sockets and the session, and it never decodes a tensor or runs a user's code.

Other threads reach it by appending to its inbox, or with one assignment in `report_load` or `blame`. So Ctrl-C cannot
leave the session half changed, and finalizers can post from anywhere. While it is idle, `lender.py` lends its socket.
"""

import contextlib
import math
import secrets
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import zmq

from tensorbroker._errors import Error, Unavailable, log
from tensorbroker.client.buffers import expect_large_blocks
from tensorbroker.client.descriptors import room_for_a_client
from tensorbroker.client.inbox import Inbox, Work
from tensorbroker.client.lender import Lender
from tensorbroker.client.options import Options
from tensorbroker.client.registry import Registry
from tensorbroker.client.shm import SharedMemory
from tensorbroker.client.status import Status
from tensorbroker.client.sub_socket import SubSocket
from tensorbroker.client.watchdog import Watchdog
from tensorbroker.net import transport
from tensorbroker.net.dialer import Dialer
from tensorbroker.protocol import GRACE, NEW, REPLY_WINDOW, Call, ClientSession, revisions
from tensorbroker.protocol.client_session import error_in
from tensorbroker.protocol.heartbeat import receipt_life
from tensorbroker.wire import SMALL, Frame, Header, Limits, header as headers

_NOTE_DELAY, _PRESSING_NOTE_DELAY = 0.02, 0.002  # A release or a confirmation waits this long for a message to ride on.
_SOON = 0.02  # Seconds.

_left_open: list[zmq.Context[Any]] = []  # A signal handler closed their clients, while its thread was inside a socket.


class IoThread:
    """It starts connecting when it is made, and runs until `leave`."""

    def __init__(self, options: Options) -> None:
        self._poller = zmq.Poller()
        with room_for_a_client():
            self.inbox = inbox = Inbox()
            self._context: zmq.Context[Any] = zmq.Context()
            self._dialer = Dialer(self._context, self._poller, options.address, options.key, sndhwm=0)
        self.status = Status(options, self._dialer.obstacle)
        self.shm = SharedMemory(options.shm, self._wake_for_release)
        self.session = ClientSession(self._send, self.shm)
        self.watchdog = Watchdog(self.status, self.session)
        self.registry = Registry(self.submit)
        self.backlog: dict[Callable[[int], None], None] = {}  # Each function sends writes that must precede a call.
        self.sub_socket = SubSocket(self._context, self._poller, options)
        self._lender = Lender(self._dialer, self.session, self.status, self.shm)
        self._options, self._id, self._token = options, secrets.token_hex(12), None
        self.post, self.later, self._waker_descriptor = inbox.post, inbox.later, inbox.waker.fileno()
        self._note_due = self._leave_by = math.inf
        self._is_mending = False  # It is offline only because a caller has left the last socket torn.
        self._tick: int | None = None  # This client has heard of every removal up to this time of the broker's.
        self._goodbye: Header = {"op": "bye"}
        self.thread = threading.Thread(target=self._run, name="tensorbroker-io", daemon=True)
        self.thread.start()

    def post_soon(self, work: Work) -> None:
        """`post` for work that can wait for the next one, or else for up to 30 ms."""
        self.inbox.posted.append(work)
        if self._lender.shortcut is None:  # Otherwise the loan will end soon enough.
            self.inbox.ensure_timer(_SOON, self._read_inbox)

    def carry(self, call: Call, *, wait: bool) -> None:
        """Sends a call from this very thread if the socket is on loan and nothing must go first, and else posts it.

        The call's `on_done` runs only if the I/O thread comes to end it.
        """
        shortcut = self._lender.shortcut
        is_free = not (self.inbox.posted or self.session.loaded or self.status.stopped)
        if shortcut and is_free:
            try:
                if shortcut.carry(call, wait=wait):
                    return
            except BaseException:  # Ctrl-C may have come just as it would have left.
                shortcut.leave(call)
                raise
        self._lender.wanted |= wait
        self.post(call)

    def abandon(self, call: Call) -> None:
        self.post(lambda: self.session.abandon(call, Error("cancelled")))

    def report_load(self, name: str, stamp: tuple[int, int]) -> None:
        """What a subscriber has loaded rides on the next message. A quiet client sends one for it, in a while."""
        self.session.loaded[name] = stamp
        self.inbox.ensure_timer(self.status.lease / 15, self._send_loads)

    def blame(self, error: str | None) -> None:
        """Has the goodbye name the type of the exception that is ending this client."""
        if error is not None:
            self._goodbye = {"op": "bye", "error": error}

    def probe(self) -> None:
        if self.watchdog.wants_probe():
            self.post(self.watchdog.probe)

    def _wake_for_release(self) -> None:
        """There is no need if a turn is due soon anyway, or if this is the I/O thread, which looks as its turn ends."""
        if self._note_due == self._lender.due == math.inf and threading.current_thread() is not self.thread:
            self.inbox.wake_once()

    # Everything below runs on the I/O thread.

    def submit(self, call: Call) -> None:
        now = time.monotonic()
        if not self.session.calls:
            self.status.expect(now)
        self.session.submit(call, now)
        self.watchdog.watch(call, now)

    def expedite(self, call: Call) -> None:
        self.session.expedite(call, time.monotonic())

    def send_backlog(self, overtakes: int = 0) -> None:
        for send_writes in list(self.backlog):
            send_writes(overtakes)

    def leave(self, turns: int = 100) -> None:
        """Says goodbye, which hands this client's queue items to others at once, and ends the thread."""
        is_early = self.session.window.holds_chores if self.session.online else self._is_mending
        if turns and is_early:  # Acknowledgements must go first, and so must the hello on a new socket.
            self.later(time.monotonic() + GRACE / 100, lambda: self.leave(turns - 1))
        elif self._leave_by == math.inf:
            self._leave_by = time.monotonic() + (GRACE if self.session.online else 0)
            if self.session.online:
                self.session.tell(self._goodbye)

    def _run(self) -> None:
        reason = Error("the client is closed")
        expect_large_blocks()
        try:
            self._poller.register(self._waker_descriptor, zmq.POLLIN)
            self._say_hello()
            while time.monotonic() < self._leave_by:
                self._turn()
        except Exception as error:
            log.exception("the I/O thread failed")
            reason = Error(f"the client's I/O thread failed: {error!r}")
        finally:
            self.status.stopped = reason
            self._lender.take_back(time.monotonic(), for_work=False)
            for call in [*self.session.calls.values(), *list(self.inbox.posted)]:
                if isinstance(call, Call):
                    call.finish(reason)
            self.inbox.posted.clear()
            self.session.calls.clear()
            self._go_offline()
            self.registry.remove(None, "", self.session.removals)
            if self._lender.has_stuck_callers:
                _left_open.append(self._context)
            else:
                self._context.destroy(linger=0)
            self.inbox.waker.close()
            self.status.changed.notify()

    def _turn(self) -> None:
        due = min(self.watchdog.due, self._note_due, self._leave_by, time.monotonic() + 60, self.inbox.due)
        while not (ready := self._poll(min(due, self._lender.due))) and time.monotonic() < due:
            if not self._lender.renew(time.monotonic()):
                break
        now = time.monotonic()  # Taken before reading, so that a pause of this process is not the broker's silence.
        if is_woken := self._waker_descriptor in ready:
            self.inbox.note_woken()
        if was_lent := self._lender.is_engaged:
            self._take_back(now)
        self.watchdog.note_turn(now)  # A pause counts for the calls that were just adopted too.
        if is_woken or was_lent:
            self._read_inbox()
        if self.sub_socket.socket in ready:
            self.sub_socket.read(self.status.limits)
        if self._dialer.socket in ready:
            self._read_replies(now)
        if self._dialer.monitor in ready:
            self._read_monitor()
        if now >= self.watchdog.due:
            self._check(now)
        self.inbox.run_timers(now)
        self._send_note(now)
        if not (self.inbox.posted or self.backlog) and self._leave_by == math.inf:
            self._lender.lend(now)

    def _poll(self, until: float) -> dict[Any, int]:
        return dict(self._poller.poll(max(0, math.ceil((until - time.monotonic()) * 1000))))

    def _take_back(self, now: float) -> None:
        unread, torn = self._lender.take_back(now, for_work=bool(self.inbox.posted))
        for call in self.session.calls.values():
            self.watchdog.watch(call, now)
        if torn:
            self._reconnect()
            self._is_mending = True
        elif unread:
            self._read(unread[0], unread[1:], now)

    def _read_inbox(self) -> None:
        for work in self.inbox.take():
            if not isinstance(work, Call):
                work()
            elif work.state is not NEW:  # A caller posts a call again when it starts to wait for it.
                self.expedite(work)
            else:
                self.send_backlog(work.overtakes)
                self.submit(work)

    def _read_replies(self, now: float) -> None:
        for _ in range(64):
            message = transport.receive(self._dialer.socket)
            if message is None:
                return
            self._read(message[0].bytes, message[1:], now)

    def _read(self, head: bytes, frames: Sequence[Frame], now: float) -> None:
        try:
            self._handle(headers.unpack(head), frames, now)
        except OSError as error:  # A segment would not map. The broker sends that reply again, on a new socket.
            self.shm.fail(error)
            self._reconnect()
        except Error as error:
            if self.session.online:
                self._fail_sent(error)
            else:
                self._refuse(error)

    def _fail_sent(self, error: Error) -> None:
        """A message could not be read far enough to tell whose reply it was, so any call may have lost its own."""
        for call in self.session.sent():
            if not call.done:
                self.session.abandon(call, Unavailable(f"a message from the broker could not be read: {error}"))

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
                self._tick = header.get("tick")
                self._remove(header["kind"], header["name"])
            elif op == "pong":
                self.watchdog.pong(now)
            elif "id" in header:
                self.session.receive(header, frames, now)
        elif error := error_in(header):
            raise error

    def _remove(self, kind: str | None, name: str, *, certain: bool = True) -> None:
        self.session.removals += 1
        self.registry.remove(kind, name, self.session.removals, certain=certain)

    def _say_hello(self) -> None:
        names = {"op": "hello", "client": self._id, "attempt": self._dialer.attempt, "revision": revisions.REVISION}
        known = {"open": [call.id for call in self.session.sent()], "since": self._tick}
        self._send(headers.pack({**names, **known, **self._options.introduction()}), ())
        self.watchdog.due = now = time.monotonic()
        self.status.ask(now)

    def _welcome(self, welcome: Header, now: float) -> None:
        status = self.status
        same_data, same_session = welcome["epoch"] == status.epoch, welcome["session"] == self._token
        # A restarted broker cannot tell a receipt that has lapsed from a write that never came, so the client must.
        lease = min(status.lease, welcome["lease"])
        life = receipt_life(self._options.timeout, lease) - 2 * lease - status.silence(now)
        status.heard(now)
        status.lease, status.relayed, status.online = welcome["lease"], bool(welcome.get("relay")), True
        status.is_outside = bool(welcome.get("outside"))
        status.limits = self.session.limits = Limits.announced(welcome["limits"])
        self.session.set_lacked(revisions.lacking(welcome))
        if nonce := self.shm.begin(welcome["shm"]):
            self._send(headers.pack({"op": "prove", "nonce": nonce}), ())
        self.sub_socket.connect(
            self._options.address._replace(port=welcome["pub"]), self._dialer.ipv6, welcome["epoch"]
        )
        self._tick = welcome.get("tick")
        for kind, name, age in welcome.get("missed", ()):
            self._remove(kind, name, certain=age < math.inf)
            self.session.missed_removal(kind, name, now - age)
        self.session.resume(same_data and not same_session, now, math.inf if same_session else life)
        self.registry.connected(same_data)
        status.epoch, status.refusal, self._token, self.watchdog.due = welcome["epoch"], None, welcome["session"], now
        status.changed.notify()

    def _go_offline(self) -> None:
        self.status.online = self.session.online = self._is_mending = False
        self.status.pings.clear()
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
        self.status.refusal, self.watchdog.due = error, 0.0
        self.status.changed.notify()

    def _check(self, now: float) -> None:
        """Replaces a socket that leads nowhere, and has the watchdog look at the calls."""
        status = self.status
        refused = status.refusal and not self.session.online and now - status.asked > 1
        if refused or status.is_dead(now) or self._dialer.is_misdirected(now):
            self._reconnect()
        if self.shm.mappings is not None:
            self.shm.mappings.prune()
        self.watchdog.check(now)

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

    def _send_loads(self) -> None:
        if self.session.loaded and self.session.online:
            self.session.tell({"op": "note"})

    def _send(self, head: bytes, frames: Sequence[Frame]) -> None:
        with contextlib.suppress(zmq.Again):  # A failed handshake has ended this socket, as its monitor will tell.
            transport.send(self._dialer.socket, [head, *frames])
        self.status.sent(time.monotonic())
