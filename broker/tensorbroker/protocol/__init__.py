"""Both ends of the conversation, as state machines with no I/O: what may be asked, and what is owed.

A request has an id that its client never reuses. The broker keeps each reply until the client confirms it, so a
request that is sent again, over a new connection, gets the same reply and is not applied again.
"""

from tensorbroker.protocol.call import CHORE, NEW, PREFETCH, QUEUED, SUBMIT, WRITE, Call
from tensorbroker.protocol.client_session import ClientSession
from tensorbroker.protocol.downloads import CHUNKS_IN_FLIGHT
from tensorbroker.protocol.heartbeat import GRACE, Heartbeat
from tensorbroker.protocol.meter import Duty, Meter
from tensorbroker.protocol.operations import KINDS, list_of
from tensorbroker.protocol.server_session import (
    ABSENT,
    REPLY_WINDOW,
    WAITING,
    Reply,
    Request,
    RequestEvent,
    RequestState,
    Route,
    Session,
)
from tensorbroker.protocol.settings import SHARD_SHIFT, Settings, check_priorities, integer, number, share_of, text
from tensorbroker.protocol.topics import BEACONS_PER_LEASE, Topic
from tensorbroker.protocol.weights_version import PUSH_LIMIT, Only, WeightsVersion, is_new, needs_data, only_of
