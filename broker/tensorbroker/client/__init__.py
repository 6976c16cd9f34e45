"""The client, in layers that each call only those below.

1. `client` and the handles, a folder for each kind. They hold only names and settings, and may be pickled.
2. The state of each resource in this process, which `registry` keeps: batchers, subscriptions and buffers.
3. `connection`, the one interface to a broker, and `cluster`, which joins the connections to several.
4. `io_thread`, which owns the sockets and the session.
"""

from tensorbroker.client.client import Client, connect
from tensorbroker.client.nstep import NStep
from tensorbroker.client.prefetch import Batches
from tensorbroker.client.queue.handle import Queue
from tensorbroker.client.replay.handle import Replay
from tensorbroker.client.replay.sample import Sample
from tensorbroker.client.store.handle import Store
from tensorbroker.client.weights.handle import Weights
from tensorbroker.client.weights.subscriber import Subscriber, Version
