"""Topics on the PUB socket. Each is a msgpack array, so none is a prefix of another."""

from typing import NamedTuple

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import header

NOTICE, DATA, ECHO = "notice", "data", "echo"

BEACONS_PER_LEASE = 3


class Topic(NamedTuple):
    epoch: str  # With this, another broker on the same port has nothing to say to a subscriber.
    channel: str
    namespace: str
    name: str
    token: str = ""  # This makes an echo topic one subscriber's own.
    only: tuple[str, ...] = ()  # These are the top-level keys that the subscriber follows, if not all.

    def encode(self) -> bytes:
        return header.dumps(self)

    @classmethod
    def decode(cls, data: bytes) -> "Topic":
        match header.loads(data, "the topic"):
            case [str(epoch), str(channel), str(namespace), str(name), str(token), list(only)]:
                if all(type(key) is str for key in only):
                    return cls(epoch, channel, namespace, name, token, tuple(only))
        raise Invalid(f"{quote(data)} is not a topic")
