"""What a client knows of the weights that it follows. `TRANSITIONS` has every change of a subscription's state."""

import enum
import math
import secrets
import time

from tensorbroker.client.condition import Condition
from tensorbroker.client.connection import Connection
from tensorbroker.client.weights.own_copy import NOTHING, OwnCopy, Received, Stamp, stamp_of
from tensorbroker.protocol import CHUNKS_IN_FLIGHT, Call, Only, Topic
from tensorbroker.protocol.topics import DATA, ECHO, NOTICE
from tensorbroker.wire import SHARED, Header, Value

SMALL_MODEL = 8 << 20


class SubscriptionState(enum.StrEnum):
    IDLE = "PUB is of no use until a subscriber polls or wants pushes, since ROUTER answers a wait"
    OFFLINE = "it will listen to PUB as soon as there is a broker"
    JOINING_NOTICES = "it has subscribed to notices, and awaits the echo that confirms that"
    NOTICES = "PUB tells it of each version"
    JOINING_PUSHES = "it has subscribed to the data, and awaits the echo that confirms that"
    PUSHES = "PUB brings it each version"
    ENDED = "its last subscriber is gone"


class SubscriptionEvent(enum.StrEnum):
    LISTEN, CONNECT, DISCONNECT = "listen", "connect", "disconnect"
    END = "end"
    WANT_PUSHES, WANT_NOTICES = "want pushes", "want notices"
    ECHO_HEARD, ECHO_LOST = "echo heard", "echo lost"


IDLE, OFFLINE, JOINING_NOTICES, NOTICES, JOINING_PUSHES, PUSHES, ENDED = SubscriptionState
LISTEN, CONNECT, DISCONNECT, END, WANT_PUSHES, WANT_NOTICES, ECHO_HEARD, ECHO_LOST = SubscriptionEvent

TRANSITIONS = {
    IDLE: {LISTEN: OFFLINE},
    OFFLINE: {CONNECT: JOINING_NOTICES},
    JOINING_NOTICES: {
        ECHO_HEARD: NOTICES,
        ECHO_LOST: JOINING_NOTICES,
        WANT_PUSHES: JOINING_PUSHES,
        DISCONNECT: OFFLINE,
    },
    NOTICES: {WANT_PUSHES: JOINING_PUSHES, DISCONNECT: OFFLINE},
    JOINING_PUSHES: {ECHO_HEARD: PUSHES, ECHO_LOST: JOINING_PUSHES, WANT_NOTICES: JOINING_NOTICES, DISCONNECT: OFFLINE},
    PUSHES: {WANT_NOTICES: JOINING_NOTICES, DISCONNECT: OFFLINE},
    ENDED: {},
}
"""An event that a state does not list changes nothing, except that `END` ends a subscription in any state."""

_CHANNELS = {JOINING_NOTICES: (NOTICE, ECHO), NOTICES: (NOTICE,), JOINING_PUSHES: (DATA, ECHO), PUSHES: (DATA,)}


class Subscription:
    """A client's subscribers to the same keys of the same weights share one.

    It ends with the last of them. The I/O thread runs every method but `report` and `taken`, whose counts only
    choose the channel and so need no lock. Subscribers read it from their own threads.
    """

    def __init__(self, connection: Connection, name: str, only: Only) -> None:
        self.name, self.only = name, only
        self.state = IDLE
        self.newest, self.size = NOTHING, 0  # This is the newest version that the client has heard of, by any path.
        self.copy = OwnCopy()
        self.announced = NOTHING  # PUB has told of this version, so no push of it is still to come.
        self.heard = -math.inf  # PUB last spoke then, and left no doubt that it had said everything.
        self.changed = Condition()
        self.subscribers: list[bool | None] = []  # This is the `push=` of each.
        self._connection = connection
        self._loaded = NOTHING
        self._unread, self._keeps_up = 0, True  # So many versions have come since a subscriber last took one.
        self._push: bool | None = False  # This is the strongest `push=` among the subscribers.
        self._echo_token, self._echo_asked = "", 0.0

    @property
    def held(self) -> Received | None:
        """The newest version's data, if it has come."""
        found = self.copy.version
        return found if found is not None and found.stamp == self.newest else None

    @property
    def held_stamp(self) -> Stamp | None:
        return held.stamp if (held := self.held) else None

    def taken(self, version: Received) -> Received:
        """Notes, on a subscriber's thread, that it takes a version."""
        if self._unread <= 1 and not self._keeps_up:
            self._keeps_up = True
            self._connection.post(self._choose_channel)
        self._unread = 0
        self.report(version.stamp)
        return version

    def report(self, stamp: Stamp) -> None:
        """Tells the broker's stats what a subscriber has loaded."""
        self._loaded = stamp
        self._connection.report_load(self.name, stamp)

    def subscribers_changed(self) -> None:
        self._push = max(self.subscribers, key=[False, None, True].index, default=False)
        if not self.subscribers:
            self._advance(END)
            self.clear()
        elif self._connection.status.online:
            self.connected()

    def listen(self) -> None:
        self._advance(LISTEN)
        if self._connection.status.online:
            self._advance(CONNECT)

    def connected(self) -> None:
        self._connection.report_load(self.name, self._loaded)  # The broker counts its subscribers by these reports.
        if self._connection.status.relayed:  # A relay learns from the topics which keys its host follows.
            self._advance(LISTEN)
        self._advance(CONNECT)
        self._choose_channel()

    def disconnected(self) -> None:
        self._advance(DISCONNECT)
        self.heard = -math.inf

    def clear(self) -> None:
        self.copy.version, self.newest, self.announced, self.size = None, NOTHING, NOTHING, 0

    def fetched(self, call: Call) -> None:
        """Takes in what ROUTER said. A whole version's download frees the one before."""
        if call.error is None:
            if stamp_of(call.result) == NOTHING:
                self.clear()
            is_whole = "values" in call.result and "bases" not in call.result
            if is_whole and (old := self.copy.version) and old.stamp < stamp_of(call.result):
                self.copy.version = None
                # Memory that was freed all at once would go back to the system, only to be faulted in again.
                if not call.received and len(old.tree.frames) > 1:
                    call.spent = list(old.tree.frames)[CHUNKS_IN_FLIGHT:]
            self.learn(call.result, call.received if is_whole else [])

    def hear(self, topic: Topic, notice: Header, values: list[Value], on_time: bool) -> None:
        """Takes in what PUB said."""
        now, stamp = time.monotonic(), stamp_of(notice)
        perhaps_deleted = stamp == NOTHING and self.newest != NOTHING  # The notice may also be merely late.
        self.heard = now if on_time and not perhaps_deleted else -math.inf
        if topic.channel == ECHO and topic.token == self._echo_token:
            self._advance(ECHO_HEARD)
        elif now - self._echo_asked > 1:  # PUB had no room for the echo, if one is awaited.
            self._advance(ECHO_LOST)
        self.learn(notice, values)
        self.announced = max(self.announced, stamp)
        self.changed.notify()

    def learn(self, notice: Header, values: list[Value]) -> None:
        stamp = stamp_of(notice)
        if stamp > self.newest:
            self.newest, self.size = stamp, notice["size"]
            self._unread += 1
            self._keeps_up &= self._unread <= 2
        if values and stamp >= self.copy.stamp:
            self.copy.version = Received(stamp, *values)
        if self._connection.maps_segments and self.copy.stamp < self.newest:  # Such a client takes no deltas.
            self.copy.version = None
        self._choose_channel()

    def _choose_channel(self) -> None:
        """Unless subscribers say otherwise, pushes go to those who keep up with a small model that they cannot map."""
        largest = SHARED if self._connection.maps_segments else SMALL_MODEL
        wanted = 0 < self.size < largest and self._keeps_up if self._push is None else self._push
        if wanted:
            self.listen()
        self._advance(WANT_PUSHES if wanted else WANT_NOTICES)

    def _advance(self, event: SubscriptionEvent) -> None:
        if event is END and self.state is not ENDED:
            self.state = ENDED
            self._connection.listen(self, [])
        if event not in TRANSITIONS[self.state]:
            return
        self.state = TRANSITIONS[self.state][event]
        if channels := _CHANNELS.get(self.state):
            if ECHO in channels:
                self._echo_token, self._echo_asked = secrets.token_hex(6), time.monotonic()
            self._connection.listen(self, [(each, self._echo_token if each == ECHO else "") for each in channels])
