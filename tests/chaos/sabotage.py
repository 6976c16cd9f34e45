"""Ways to break a broker on purpose, to show that the checker notices. Each patches the process that calls it."""

from tensorbroker.core.namespace import Namespace
from tensorbroker.core.removals import RemovalLog
from tensorbroker.core.weights import Weights
from tensorbroker.journal.log import Log
from tensorbroker.journal.snapshots import TableSnapshot
from tensorbroker.journal.table import TableLog
from tensorbroker.server.sessions import Sessions
from tests.chaos import items


def deduplication():
    """A client that comes back finds that the replies to its writes are forgotten."""
    attach = Sessions.attach

    def forgetful(*args):
        session = attach(*args)
        session.confirm(list(session.replies))
        return session

    Sessions.attach = forgetful


def receipts():
    """The journal keeps each write, but not who made it, so a retry across a restart is taken for a new one."""
    append = Log.append
    Log.append = lambda log, header, values=(), receipts=None: append(log, header, values)


def journal():
    """Writes are acknowledged, and never reach the disk."""
    append = Log.append

    def careless(log, header, *args, **kwargs):
        if header["type"] not in ("rows", "change"):
            append(log, header, *args, **kwargs)

    Log.append = careless


def frames():
    """The journal changes one bit of each frame that is stored raw."""
    record = TableLog._rows

    def flipped(images):
        blocks = images.blocks.copy()
        blocks[images.starts()[:-1][images.lengths == items.FRAME_BYTES], 0] ^= 1
        return images._replace(blocks=blocks)

    def flipping(journal, start, rows, masses):
        return record(journal, start, rows._replace(groups=list(map(flipped, rows.groups))), masses)

    TableLog._rows = flipping


def reset():
    """A reset leaves one table as it is."""
    remove = Namespace.remove
    Namespace.remove = lambda namespace, resource: None if resource.name == "plain" else remove(namespace, resource)


def removals():
    """A client that comes back is not told of the reset that it missed."""
    RemovalLog.missed = lambda *_: []


def lineage():
    """Weights keep their lineage after a restart, so a number that is used again passes for the same version."""
    restore = Weights.restore

    def trusting(weights, *args):
        restore(weights, *args)
        weights._recovered = None

    Weights.restore = trusting


def snapshots():
    """A backup has each table as it was 300 items earlier."""
    begin = TableSnapshot.__init__

    def early(snapshot, *args):
        begin(snapshot, *args)
        snapshot._end -= 300

    TableSnapshot.__init__ = early


SABOTAGES = {
    each.__name__: each for each in (deduplication, receipts, journal, frames, reset, removals, lineage, snapshots)
}
