"""What the core asks the server to send."""

from typing import NamedTuple

from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.server_session import Reply, Request
from tensorbroker.protocol.weights_version import WeightsVersion


class Answer(NamedTuple):
    request: Request
    reply: Reply


class Upload(NamedTuple):
    request: Request
    again: bool  # The client must send the whole request again, and not only its values.


class Announce(NamedTuple):
    name: tuple[str, str]  # This names a namespace, and some weights in it.
    version: WeightsVersion
    pushes: Meter  # The server counts the version here if it pushes the data to anyone.


class Removed(NamedTuple):
    namespace: str
    kind: str | None  # This is None for a reset, which removes every resource.
    name: str


Effect = Answer | Upload | Announce | Removed
