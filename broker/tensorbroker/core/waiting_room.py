"""The data that parked writes hold beyond the memory limit. Those that find no room drop it, and are asked again."""

from collections import Counter

from tensorbroker.protocol import Request

WAITING_ROOM = 64 << 20

_QUOTA_SHARE = WAITING_ROOM // 4  # A namespace that is held to a quota must not crowd the others out while it waits.


class WaitingRoom:
    """Its bytes, in all and by namespace. The loop's thread owns it."""

    def __init__(self) -> None:
        self.bytes = 0
        self._by_namespace: Counter[str] = Counter()

    def enter(self, request: Request, size: int, quota: int | None) -> bool:
        """Returns False if there is no room."""
        namespace, most = request.session.namespace, WAITING_ROOM if quota is None else min(quota, _QUOTA_SHARE)
        if self.bytes + size > WAITING_ROOM or self._by_namespace[namespace] + size > most:
            return False
        if size:
            request.waiting_bytes = size
            self.bytes += size
            self._by_namespace[namespace] += size
        return True

    def leave(self, request: Request) -> None:
        namespace, size, request.waiting_bytes = request.session.namespace, request.waiting_bytes, 0
        self.bytes -= size
        self._by_namespace[namespace] -= size
        if not self._by_namespace[namespace]:
            del self._by_namespace[namespace]
