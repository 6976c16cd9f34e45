"""A ZeroMQ daemon between reinforcement-learning actors and their learners: replay, queues, a store and weights.

The names below are the whole public interface. Every submodule is private.
Each is imported at its first use, so that the command line can start without NumPy and ZeroMQ.
"""

import importlib as _importlib
import multiprocessing.util as _  # noqa: F401 - Its exit hook closes clients, and must run after the user's own.
import typing as _typing

from tensorbroker._errors import Error, Finished, Invalid, LimitExceeded, Timeout, Unauthorized, Unavailable

if _typing.TYPE_CHECKING:
    from tensorbroker.client.client import Client, connect
    from tensorbroker.client.nstep import NStep
    from tensorbroker.client.prefetch import Batches
    from tensorbroker.client.queue.handle import Queue
    from tensorbroker.client.replay.handle import Replay
    from tensorbroker.client.replay.sample import Sample
    from tensorbroker.client.store.handle import Store
    from tensorbroker.client.weights.handle import Weights
    from tensorbroker.client.weights.subscriber import Subscriber, Version
    from tensorbroker.server.spawn import Broker, serve

__all__ = [
    "Batches",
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

_HOMES = {
    "Client": "client.client",
    "connect": "client.client",
    "NStep": "client.nstep",
    "Batches": "client.prefetch",
    "Queue": "client.queue.handle",
    "Replay": "client.replay.handle",
    "Sample": "client.replay.sample",
    "Store": "client.store.handle",
    "Subscriber": "client.weights.subscriber",
    "Version": "client.weights.subscriber",
    "Weights": "client.weights.handle",
    "Broker": "server.spawn",
    "serve": "server.spawn",
}

if not _typing.TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
