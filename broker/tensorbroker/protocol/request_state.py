"""The life of a request in the broker: its states, and the events by which the engine moves it between them."""

from enum import StrEnum, auto


class RequestState(StrEnum):
    PENDING = auto()  # It is running, parked, or behind its client's earlier writes.
    DORMANT = auto()  # It is pending too, but its resource was removed, and it must not create that again by itself.
    UPLOADING = auto()  # The broker has asked for its values.
    RESENDING = auto()  # The broker has asked for the whole request again.
    CLOSED = auto()  # It was answered, or dropped with its connection.


class RequestEvent(StrEnum):
    PULL = auto()  # Its resource could serve it, but its values have not been sent.
    ASK_AGAIN = auto()  # It refers to an image that its table does not hold.
    ARRIVE = auto()  # All that the broker asked for has arrived.
    ORPHAN = auto()  # Its resource was removed while it was parked there.
    WAKE = auto()  # A later request has named the removed resource.
    CLOSE = auto()


PENDING, DORMANT, UPLOADING, RESENDING, CLOSED = RequestState
PULL, ASK_AGAIN, ARRIVE, ORPHAN, WAKE, CLOSE = RequestEvent

TRANSITIONS = {
    PENDING: {PULL: UPLOADING, ASK_AGAIN: RESENDING, ORPHAN: DORMANT, CLOSE: CLOSED},
    DORMANT: {ORPHAN: DORMANT, WAKE: PENDING, CLOSE: CLOSED},
    UPLOADING: {ARRIVE: PENDING, CLOSE: CLOSED},
    RESENDING: {ARRIVE: PENDING, CLOSE: CLOSED},
    CLOSED: {},
}

WAITING = frozenset({PENDING, DORMANT})
"""The states in which a request waits for the broker, and can time out. In the other open ones, the broker waits."""
