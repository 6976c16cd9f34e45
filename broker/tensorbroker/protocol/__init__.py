"""Both ends of the conversation, as state machines with no I/O: what may be asked, and what is owed.

A request has an id that its client never reuses. The broker keeps each reply until the client confirms it, so a
request that is sent again, over a new connection, gets the same reply and is not applied again.
"""

from tensorbroker.protocol.call import Call
from tensorbroker.protocol.heartbeat import GRACE
from tensorbroker.protocol.meter import Meter
from tensorbroker.protocol.operations import KINDS, list_of
from tensorbroker.protocol.request_state import WAITING, RequestEvent, RequestState
from tensorbroker.protocol.server_session import Reply, Request, Route, Session
from tensorbroker.protocol.settings import Settings, integer, number, text
from tensorbroker.protocol.topics import Topic
from tensorbroker.protocol.weights_version import Only, WeightsVersion
