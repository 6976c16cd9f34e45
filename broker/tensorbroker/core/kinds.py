"""What creates each kind of resource, given its name, its settings, its namespace and the time."""

from collections.abc import Callable

from tensorbroker.core.queue import Queue
from tensorbroker.core.replay.shard import new_table
from tensorbroker.core.resource import Resource
from tensorbroker.core.store import Store
from tensorbroker.core.weights import Weights

CREATE: dict[str, Callable[..., Resource]] = {"replay": new_table, "queue": Queue, "store": Store, "weights": Weights}
