"""A dispatcher with no sockets and no shared memory, on a clock that the caller turns."""

import dataclasses

import msgpack
import numpy as np

from tensorbroker.config.options import configure
from tensorbroker.core.queue.queue import Queue
from tensorbroker.core.replay.table import Table
from tensorbroker.core.store import Store
from tensorbroker.server.dispatcher import Dispatcher
from tensorbroker.shm.offload import patch_at_once
from tensorbroker.wire.header import TAG
from tests.core.harness import NoPool
from tests.fuzz.shapes import LIMITS
from tests.fuzz.tape import pack

_CONFIG = dataclasses.replace(configure(max_memory=50_000, quotas={"other": 20_000}), limits=LIMITS)


class NoThread:
    """Stands for the offloader of a broker that has no shared memory, and does its work at once."""

    patch = patch_at_once


class World:
    def __init__(self, config=_CONFIG):
        self.now, self.replies = 0.0, []
        self.deaf = set()  # routes that have stopped reading
        self.dispatcher = Dispatcher(config, NoPool(), NoThread, self._send, lambda announcement: None, self.now)
        self.engine, self.sessions = self.dispatcher.engine, self.dispatcher.sessions

    def tell(self, route, header, frames=()):
        """Delivers a message, and returns the headers of all that the broker sent because of it, to anyone."""
        self.replies = []
        self.dispatcher.receive(route, header if type(header) is bytes else TAG + pack(header), frames, self.now)
        while self.engine.busy:
            self.engine.turn(self.now)
        self.dispatcher.responder.end_turn(self.now)
        return self._checked()

    def wait(self, seconds):
        self.now, self.replies = self.now + seconds, []
        self.engine.turn(self.now)
        self.sessions.expire(self.now)
        self.dispatcher.responder.end_turn(self.now)
        self._checked()

    def resources(self):
        return [resource for space in self.engine.namespaces.values() for resource in space.resources.values()]

    def fingerprints(self):
        return {resource: _fingerprint(resource) for resource in self.resources() if not resource.vacant}

    def end(self):
        """With every client gone nothing may wait or be leased, and with every resource gone no byte is in use."""
        engine, context = self.engine, self.dispatcher.context
        for session in list(self.sessions.by_id.values()):
            self.sessions.dismiss(session, self.now)
        self.wait(0)
        assert not (engine._parked or engine._congested or engine.waiting_bytes), "a request outlived its client"
        assert not any(space.absent for space in engine.namespaces.values()), "a request outlived its client"
        for resource in self.resources():
            assert not resource.vacant, f"{resource} was left behind by a read"
            assert not (resource.wait_queues or resource.stats(self.now).get("leased")), f"{resource} waits for nobody"
            resource.namespace.remove(resource)
        counts = context.budget.used, *context.budget.held.values(), context.budget.set_aside, context.resources
        assert not any(counts), "memory or a resource is still counted"
        while engine.busy:
            engine.turn(self.now)
        assert not (context.blocks.waste or context.blocks._blocks or context.alarms), "a queue left something behind"

    def _send(self, route, message):
        self.replies.append(msgpack.unpackb(message[0][len(TAG) :], strict_map_key=False))
        return route not in self.deaf

    def _checked(self):
        for reply in self.replies:
            assert not reply.get("message", "").startswith("the broker failed"), reply["message"]
        return self.replies


def _fingerprint(resource):
    if isinstance(resource, Table):
        resource.catch_up()  # Any request may write the inserts that the table has taken.
        if not (contents := resource.storage):
            return None
        arrays = contents.ring.take(np.arange(min(contents.ring.slots, 8)))
        arrays += [resource.selector.tree.leaves] if resource.settings["alpha"] else []
        return contents.first, contents.end, resource.sampled, [array[:8].tobytes() for array in arrays]
    if isinstance(resource, Queue):
        return resource.finished, [(run.id, run.count, run.holder) for run in resource.items.runs.values()]
    return dict(resource.entries) if isinstance(resource, Store) else (resource.version, resource.newest.values)
