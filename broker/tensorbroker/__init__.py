"""A ZeroMQ daemon between reinforcement-learning actors and their learners: replay, queues, a store and weights.

The names below are the public interface. Every submodule is private, but for the adapters `sb3` and `torchrl`.
Each is imported at its first use, so that the command line can start without NumPy and ZeroMQ.
"""

import importlib as _importlib
import multiprocessing.util as _  # noqa: F401 - Its exit hook closes clients, and must run after the user's own.
import typing as _typing

from tensorbroker._errors import Error, Finished, Invalid, LimitExceeded, Timeout, Unauthorized, Unavailable

if _typing.TYPE_CHECKING:
    from tensorbroker.client import Batches, Client, NStep, Queue, Replay, Sample, Store, Subscriber, Version, Weights
    from tensorbroker.client.client import connect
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

if not _typing.TYPE_CHECKING:  # A type checker would otherwise accept any name.

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = "server.spawn" if name in ("Broker", "serve") else "client"
        globals()[name] = value = getattr(_importlib.import_module(f"{__name__}.{home}"), name)
        return value


def __dir__() -> list[str]:
    return [*__all__, *(name for name in globals() if name.startswith("__"))]
