"""A client's knowledge of whether its broker is there: when to ping, and for how long it has had no answer."""

import math

GRACE = 1.0
"""Seconds that a call past its deadline still waits for the broker to say how it ended."""


class Heartbeat:
    def __init__(self, patience: float, now: float) -> None:
        self.patience = max(patience, 0.1)  # how long the broker may be unreachable
        self.lease = 30.0  # until the broker says
        self.silent_since: float | None = now  # since when an answer has been due
        self.asked = now  # when the last ping or hello went
        self._sent = self._news = now

    def sent(self, now: float) -> None:
        self._sent = now

    def heard(self, now: float) -> None:
        self.silent_since, self._news = None, now

    def expect(self, now: float) -> None:
        """A call has gone to a broker that owed us nothing."""
        self._news = now

    def ask(self, now: float) -> None:
        """A ping or a hello has gone, or the socket has closed."""
        self.asked = now
        if self.silent_since is None:
            self.silent_since = now

    def silence(self, now: float) -> float:
        return 0.0 if self.silent_since is None else now - self.silent_since

    def next_ping(self, *, waiting: bool) -> float:
        """Pings renew our lease. While calls wait, they also tell a parked request from a lost broker."""
        if self.silent_since is not None:
            return math.inf
        renewal = self._sent + self.lease / 3
        return min(renewal, self._news + min(self.lease / 3, self.patience / 4)) if waiting else renewal

    def wants_answer(self, now: float, *, waiting: bool) -> bool:
        """An idle client mostly renews its lease with a note, which spares a broker with thousands of them a reply."""
        return waiting or now - self._news >= self.lease * 0.9

    def is_dead(self, now: float) -> bool:
        """Whether to give up on this socket, and try another."""
        return self.silent_since is not None and now - self.asked > self.lease
