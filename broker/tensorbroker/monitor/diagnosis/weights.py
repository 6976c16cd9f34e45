"""Weights that are no longer published, or no longer loaded."""

from collections.abc import Iterator

from tensorbroker._errors import quote
from tensorbroker.core.weights import Weights
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext, duration, name_clients, several
from tensorbroker.monitor.resource_stats import Figures, lag_of

_STALE = 2  # Weights are stale after so many leases.
_OVERDUE = 10  # A version is overdue after so many times the mean interval between publishes.


def stale(context: RuleContext, name: str, figures: Figures) -> Iterator[Finding]:
    """Only clients that produce data count: an evaluator may keep one version for as long as it likes."""
    overdue, lagging = _is_overdue(context, figures), figures["lag_seconds"] > _STALE * context.lease
    if not (overdue or lagging):
        return
    actors = [session for session in context.sessions if name in session.loaded and context.is_producing(session)]
    if overdue and (actors or context.is_stalled(figures["blocked"]["read"])):
        users = f"{several(len(actors), 'actor')} still at work on it" if actors else "clients waiting for the next"
        yield Finding(
            "weights_stale",
            f"Weights {quote(name)} are stale: version {figures['version']:,} is {duration(figures['version_age'])} "
            f"old, with {users}. One used to come every {duration(figures['publish_interval'])}. Check that the "
            "learner is running, and still publishes.",
        )
    lags = {session: lag_of(session, context.namespace.find(Weights, name), name, context.now) for session in actors}
    behind = [session for session, lag in lags.items() if lag.lag > 1 and lag.lag_seconds > _STALE * context.lease]
    if behind:
        behind.sort(key=lambda session: -lags[session].lag_seconds)
        worst = lags[behind[0]]
        yield Finding(
            "weights_stale",
            f"Weights {quote(name)} are stale in {several(len(behind), 'actor')}: {name_clients(behind)}. The newest "
            f"version is {figures['version']:,}, and the worst is {worst.lag:,} behind, having passed over newer "
            f"ones for {duration(worst.lag_seconds)}. Have the actors call load_into more often.",
        )


def _is_overdue(context: RuleContext, figures: Figures) -> bool:
    """Weights that were published once or twice may be meant to stay, as a frozen teacher's are."""
    if figures["publishes"] < 3:
        return False
    return bool(figures["version_age"] > max(_STALE * context.lease, _OVERDUE * figures["publish_interval"]))
