"""Small messages of a relay's clients, as one frame: a tag, and then `[[via, header, [frame, ...]], ...]`."""

from collections.abc import Sequence

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import header

TAG = b"TJ\x01"
MOST_MESSAGES = 64

Message = tuple[bytes, bytes, Sequence[bytes]]


def pack(messages: Sequence[Message]) -> bytes:
    return TAG + header.dumps(messages)


def unpack(frame: bytes) -> list[Message]:
    listed = header.loads(frame[len(TAG) :], "a bundle")
    if type(listed) is not list or len(listed) > MOST_MESSAGES:
        raise Invalid(f"a bundle must be a list of up to {MOST_MESSAGES} messages, not {quote(listed)}")
    return list(map(_message, listed))


def _message(entry: object) -> Message:
    match entry:
        case [bytes(via), bytes(head), list(frames)] if {bytes}.issuperset(map(type, frames)):
            return via, head, frames
    raise Invalid(f"a bundled message must be [via, header, frames], not {quote(entry)}")
