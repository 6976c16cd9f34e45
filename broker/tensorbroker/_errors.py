"""The errors that tensorbroker raises, and its logger. On the wire, an error is its class name and its message."""

import logging
import re
import reprlib

log = logging.getLogger("tensorbroker")


class Error(Exception):
    """The base of every tensorbroker error."""


class Timeout(Error, TimeoutError):
    """A call's `timeout` passed. If the call was a write, it was not applied."""


class Unavailable(Error, ConnectionError):
    """The broker could not be reached. If the call was a write, its outcome is unknown."""


class Invalid(Error, ValueError):
    """An argument, a setting or a message was wrong, and changed nothing."""


class LimitExceeded(Error):
    """A request went past one of the broker's limits, and changed nothing."""


class Unauthorized(Error):
    """The broker does not accept this client's key, or the key's scope forbids the call."""


class Finished(Error):
    """The namespace's run is over."""


BY_NAME: dict[str, type[Error]] = {error.__name__: error for error in Error.__subclasses__()} | {"Error": Error}

for _error in BY_NAME.values():
    _error.__module__ = "tensorbroker"


class _Brief(reprlib.Repr):
    def repr_int(self, x: int, level: int) -> str:
        """Python refuses to print an integer of thousands of digits."""
        return super().repr_int(x, level) if x.bit_length() < 4096 else f"<an integer of {x.bit_length():,} bits>"


_brief = _Brief()
_brief.maxstring = _brief.maxother = 120
_brief.maxlist = 12
# Joined emoji and scripts such as Persian need these invisible characters. Latin, Greek and Cyrillic do not.
_JOINER = re.compile(r"(?<=[^\0-\u052f])\\u(200[cd])(?=[^\0-\u052f])")


def a_type(thing: object) -> str:
    """The name of a thing's type, with an article: "an int"."""
    name = type(thing).__name__
    return f"{'an' if name[0] in 'aeioAEIO' else 'a'} {name}"


def quote(thing: object) -> str:
    """Someone else's text or data, escaped and shortened to stand in a message."""
    return _JOINER.sub(lambda found: chr(int(found[1], 16)), _brief.repr(thing))


def fresh(error: Error) -> Error:
    """A copy to raise. The original would gather a traceback, and through it keep the caller's buffers alive."""
    return type(error)(*error.args)
