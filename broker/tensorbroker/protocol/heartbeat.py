"""A client's knowledge of whether its broker is there: when to ping, and for how long it has had no answer."""

import math
from collections import deque

GRACE = 1.0  # Seconds that a call past its deadline still waits for the broker to say how it ended.


def receipt_life(patience: float, lease: float) -> float:
    """For how many seconds a broker keeps the results of an absent client's writes, for it to find when it retries."""
    return min(patience, 86_400) + 10 * lease


class Heartbeat:
    """The times of the last messages in each direction. The I/O thread changes them, and any thread may read them."""

    def __init__(self, patience: float, now: float) -> None:
        self.patience = max(patience, 0.1)  # The broker may be unreachable for this long before calls fail.
        self.lease = 30.0  # The broker's welcome gives the real one.
        self.silent_since: float | None = now  # An answer has been due since then.
        self.asked = now  # The last ping or hello went then.
        self.pings: deque[float] = deque()  # The pings that await their pongs went at these times.
        self._sent = self._heard = now

    def sent(self, now: float) -> None:
        self._sent = now

    def heard(self, now: float) -> None:
        self.silent_since, self._heard = None, now

    def expect(self, now: float) -> None:
        """Notes a call to a broker that owed no reply, so that its silence until now does not count against it."""
        self._heard = now

    def ask(self, now: float) -> None:
        """Notes that a ping or a hello has gone."""
        self.asked = now
        if self.silent_since is None:
            self.silent_since = now

    def silence(self, now: float) -> float:
        since = self.silent_since
        return 0.0 if since is None else now - since

    def lag(self, now: float) -> float:
        """How long the oldest ping has been out. On a slow link it waits behind writes, while their replies come."""
        return now - self.pings[0] if self.pings else 0.0

    def next_ping(self, *, waiting: bool) -> float:
        """Pings renew the lease. While calls wait, they also tell a parked request from a lost broker."""
        if self.silent_since is not None:
            return math.inf
        renewal = self._sent + self.lease / 3
        return min(renewal, self._heard + min(self.lease / 3, self.patience / 4)) if waiting else renewal

    def wants_answer(self, now: float, *, waiting: bool) -> bool:
        """An idle client mostly renews its lease with a note, which spares a broker with thousands of them a reply."""
        return waiting or now - self._heard >= self.lease * 0.9

    def is_dead(self, now: float) -> bool:
        """Whether to give up on this socket, and try another."""
        return self.silent_since is not None and now - self.asked > self.lease
