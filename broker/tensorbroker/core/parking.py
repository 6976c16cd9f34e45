"""Where each parked request waits, and in whose stats that counts."""

from collections.abc import Hashable
from typing import NamedTuple

from tensorbroker.core.resource import Resource
from tensorbroker.core.wait_queues import WaitQueues, WaitStats
from tensorbroker.protocol import Reply, Request


class Place(NamedTuple):
    wait_queues: WaitQueues
    resource: Resource | None = None
    side: WaitStats | None = None


class Parking(dict[Request, Place]):
    """The loop's thread owns it."""

    def __init__(self) -> None:
        self.changed_sides: set[WaitStats] = set()

    def park(self, request: Request, key: Hashable, place: Place) -> None:
        if request in self and self[request].wait_queues is not place.wait_queues:
            self.unpark(request)
        place.wait_queues.park(request, key)
        if request not in self:
            self[request] = place
            self._count(place.side, 1)

    def unpark(self, request: Request) -> Place | None:
        if place := self.pop(request, None):
            place.wait_queues.remove(request)
            self._count(place.side, -1)
            if place.resource is not None:
                place.resource.notify()
        return place

    def update_stats(self, now: float) -> None:
        while self.changed_sides:
            self.changed_sides.pop().update(now)

    def _count(self, side: WaitStats | None, change: int) -> None:
        if side is not None:
            side.waiting += change
            self.changed_sides.add(side)


def count_reply(request: Request, reply: Reply, side: WaitStats, now: float) -> None:
    """Counts a request that its resource has answered, in the stats of its side and of its client."""
    operation, session = request.operation, request.session
    if operation.polls:
        side.poll(now)
    elif (operation.write or operation.bulky) and (operation.served_if is None or operation.served_if(request.args)):
        side.serve(session, now)
        if operation.items is not None:
            count = session.produce if operation.write else session.items_out.add
            count(operation.items(request, reply), now)
