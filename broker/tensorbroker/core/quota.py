"""A namespace's part of the memory limit. Whatever draws on a quota draws on the broker's budget too."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase

from tensorbroker._errors import quote
from tensorbroker.core.budget import Budget

_BOUNDLESS = 1 << 62


class Quota(Budget):
    """The bytes that one namespace uses. What is free, or spare, is the less of its own and the broker's."""

    def __init__(self, limit: int, namespace: str, whole: Budget, *, enforced: bool) -> None:
        """One that is not yet `enforced` only counts, so that a journal's data comes back whatever its size."""
        super().__init__(limit)
        self.name, self.overhead = f"the quota of namespace {quote(namespace)}", whole.overhead
        self.credit = 0 if enforced else _BOUNDLESS
        self._whole = whole
        self._passed_on = 0  # The broker has set so much aside for this namespace's weights.

    def __str__(self) -> str:
        return f"{self.name}, which is {self.limit:,}"

    @property
    def whole(self) -> Budget:
        return self._whole

    @property
    def free(self) -> int:
        return min(self._own_free, self._whole.free)

    @property
    def _own_free(self) -> int:
        return self.limit + self.credit - self.used

    def spare(self, share: int, *, for_weights: bool = True) -> int:
        own = self._own_free - max(self.limit // share, self.set_aside * for_weights)
        return min(own, self._whole.spare(share, for_weights=for_weights))

    def tightest(self, room: Callable[[Budget], int]) -> Budget:
        return self._whole if room(self._whole) <= room(self) else self

    def enforce(self) -> None:
        self.credit = 0
        self._pass_on()

    def keep_aside(self, size: int) -> None:
        self.set_aside += size
        self._pass_on()

    def charge(self, size: int, kind: str, *, fresh: bool = False) -> None:
        self.used += size
        self.held[kind] += size
        self._whole.charge(size, kind, fresh=fresh)
        if self.set_aside:
            self._pass_on()
        if size < 0 and self.starved:  # Until now they were kept apart, so that others' traffic did not retry them.
            self._whole.starved |= self.starved
            self.starved.clear()

    def _pass_on(self) -> None:
        """With the room for its weights, a namespace must still take no more from the others than its quota."""
        before, self._passed_on = self._passed_on, min(self.set_aside, max(self._own_free, 0))
        self._whole.keep_aside(self._passed_on - before)


def quota_for(namespace: str, quotas: Mapping[str, int]) -> int | None:
    return min((size for pattern, size in quotas.items() if fnmatchcase(namespace, pattern)), default=None)
