"""A check before a client is made, since ZeroMQ aborts the process if descriptors run out while a context starts."""

import contextlib
import threading
from collections.abc import Iterator

from tensorbroker import _posix
from tensorbroker._errors import LimitExceeded
from tensorbroker.net.transport import lacks_descriptors

_NEEDED = 24  # A client takes about half as many. Earlier clients may still be opening theirs.

_making = threading.RLock()


@contextlib.contextmanager
def room_for_a_client() -> Iterator[None]:
    with _making:
        if lacks_descriptors(_NEEDED):
            raise LimitExceeded(
                f"a new client needs {_NEEDED} free file descriptors, and this process has too many open files; "
                "share one client between threads, close those not in use, or raise `ulimit -n`"
            )
        yield


def _after_fork() -> None:
    global _making
    _making = threading.RLock()


_posix.around_fork(in_child=_after_fork)
