"""Ways to break a broker on purpose, to show that the checker notices. Each patches the process that calls it."""

from tensorbroker.journal.log import Log
from tensorbroker.server.sessions import Sessions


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


SABOTAGES = {sabotage.__name__: sabotage for sabotage in (deduplication, receipts, journal)}
