"""The one copy of some weights that a client holds besides its targets, and which deltas bring up to date."""

import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

from tensorbroker._errors import Error, log
from tensorbroker.wire import Header, Limits, Value, delta

Stamp = tuple[int, int]  # A lineage and a version.

NOTHING: Stamp = (0, 0)


class Received(NamedTuple):
    """The data of one version. Whoever reads the bytes of `tree` must hold that object meanwhile."""

    stamp: Stamp
    tree: Value
    meta: Value


def stamp_of(notice: Header) -> Stamp:
    lineage, version = notice["stamp"] or NOTHING
    return lineage, version


class OwnCopy:
    """The I/O thread replaces `version` with a whole one, and subscribers patch it on their own threads.

    A race between them leaves some true version in place, and so costs at most one more fetch.
    """

    def __init__(self) -> None:
        self.version: Received | None = None
        self._patching = threading.RLock()

    @property
    def stamp(self) -> Stamp:
        return version.stamp if (version := self.version) else NOTHING

    def base(self) -> Stamp | None:
        """The stamp to ask for deltas from, once any thread that is patching has finished."""
        with self._patching:
            return None if (stamp := self.stamp) == NOTHING else stamp

    def patch(self, reply: Header, values: Sequence[Value], limits: Limits) -> Received | None:
        """The version that a reply's deltas lead to, or None if it must be fetched again."""
        stamp, bases = stamp_of(reply), list(map(tuple, reply["bases"]))
        with self._patching:
            base = self.version
            if base is None or base.stamp not in bases:  # Another thread has come first.
                return base if base is not None and base.stamp >= stamp else None
            self.version, changes = None, values[bases.index(base.stamp) : -1]
            tree, reader = base.tree.pinned(), weakref.ref(base.tree)
            del base  # If the tree dies with this, no other thread is reading it.
            try:
                deltas = [delta.Delta(each, limits) for each in changes]
                tree = delta.apply(tree, deltas, limits, in_place=reader() is None)
            except Error as error:
                log.warning("version %d is fetched whole, since %s", stamp[1], error)
                return None
            self.version = patched = Received(stamp, tree, values[-1])
            return patched
