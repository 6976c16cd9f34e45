"""A ZeroMQ daemon between reinforcement-learning actors and their learners: replay, queues, a store and weights.

The names below are the whole public interface. Every submodule is private.
"""

from tensorbroker._errors import Error, Finished, Invalid, LimitExceeded, Timeout, Unauthorized, Unavailable
from tensorbroker.client.client import Client, connect
from tensorbroker.client.nstep import NStep
from tensorbroker.client.queue import Queue
from tensorbroker.client.replay import Replay, Sample
from tensorbroker.client.store import Store
from tensorbroker.client.subscriber import Subscriber, Version
from tensorbroker.client.weights import Weights
from tensorbroker.server.child import Broker, serve

__all__ = [
    "Broker",
    "Client",
    "Error",
    "Finished",
    "Invalid",
    "LimitExceeded",
    "NStep",
    "Queue",
    "Replay",
    "Sample",
    "Store",
    "Subscriber",
    "Timeout",
    "Unauthorized",
    "Unavailable",
    "Version",
    "Weights",
    "connect",
    "serve",
]
