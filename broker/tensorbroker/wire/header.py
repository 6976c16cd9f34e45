"""A message's first frame: the protocol tag, then a msgpack map."""

from typing import Any

import msgpack

from tensorbroker._errors import Invalid, quote

Header = dict[str, Any]

VERSION = 1
TAG = b"TB" + bytes([VERSION])


def dumps(thing: object) -> bytes:
    try:
        data: bytes = msgpack.Packer(buf_size=1024).pack(thing)  # Calling packb would allocate 256 KB each time.
    except UnicodeEncodeError as error:
        raise Invalid(f"the text {quote(error.object)} is not valid Unicode") from None
    return data


def loads(data: bytes, what: str) -> Any:
    """Unpacks msgpack that may be anything at all. `what` names it in the error."""
    try:
        if len(data) > 1024:
            # Unpacking allocates an array at its declared length, so a skip first proves that the elements exist.
            scout = msgpack.Unpacker(max_buffer_size=len(data))
            scout.feed(data)
            scout.skip()
        return msgpack.unpackb(data, strict_map_key=False, max_ext_len=0)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise Invalid(f"{what} is not valid msgpack: {quote(str(error) or type(error).__name__)}") from None


def pack(header: Header) -> bytes:
    return TAG + dumps(header)


def unpack(frame: bytes) -> Header:
    if not frame.startswith(TAG):
        if frame.startswith(TAG[:2]) and len(frame) > 2:
            raise Invalid(f"the peer speaks protocol version {frame[2]}, and this end speaks {VERSION}")
        raise Invalid(f"the header does not start with the protocol tag {TAG!r}, but with {frame[:8]!r}")
    header = loads(frame[len(TAG) :], "the header")
    if not isinstance(header, dict):
        raise Invalid(f"the header must be a map, not {quote(header)}")
    return header
