"""Clients that were lost, and actors that are there but have stopped."""

from collections import defaultdict
from collections.abc import Iterator

from tensorbroker.monitor.connection_log import REASONS, Departure
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext, duration, roll, several
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol.operations import KINDS
from tensorbroker.protocol.server_session import Session

_MOURNING = 10  # leases for which a loss is reported
_LONG_PAUSE = 4  # times the longest that an actor has paused before


def lost(case: RuleContext) -> Iterator[Finding]:
    suspects = [
        gone
        for gone in reversed(case.departed)
        if gone.worked and gone.reason in ("disconnected", "silent") and case.now - gone.at < _MOURNING * case.lease
    ]
    if not suspects:
        return
    began = case.now - max((figures["age"] for figures in _resources(case, KINDS)), default=0)  # or was last reset
    if unreplaced := _unreplaced(case, [gone for gone in suspects if gone.at > began]):
        latest = unreplaced[0]
        yield Finding(
            "client_lost",
            f"The run has lost {several(len(unreplaced), 'client')}: {roll(unreplaced)}. "
            f"{'It' if len(unreplaced) == 1 else 'The latest'} {REASONS[latest.reason]}, "
            f"{duration(case.now - latest.at)} ago. Look in its log for a crash or a kill for memory, check its "
            "host's network, and start it again.",
            case.namespace.name,
        )


def silent(case: RuleContext) -> Iterator[Finding]:
    """A client's own thread sends its heartbeats, so an actor whose environment hangs stays connected."""
    stopped = [(pause, session) for session in case.sessions if (pause := _unusual_pause(case, session))]
    if stopped and _is_running(case):
        stopped.sort(key=lambda entry: -entry[0])
        yield Finding(
            "actor_silent",
            f"{several(len(stopped), 'actor')} went silent: {roll([session for _, session in stopped])}, still "
            f"connected, with nothing written for up to {duration(stopped[0][0])} while the run goes on. The broker is "
            "not holding anything up: look for an environment that hangs, or close a client that is done.",
            case.namespace.name,
        )


def _unreplaced(case: RuleContext, losses: list[Departure]) -> list[Departure]:
    """A client of the same name that connected later makes up for the losses before it, though for one at a time."""
    arrivals: dict[str, list[float]] = defaultdict(list)  # the earliest first
    for session in case.sessions:
        arrivals[_role(session)].append(session.joined)
    unreplaced = []
    for gone in losses:
        joined, died = gone.at - gone.connected_seconds, gone.at - (case.lease if gone.reason == "silent" else 0)
        if (times := arrivals[_role(gone)]) and times[-1] > max(joined, died):
            times[-1] = joined  # so that it also ends a loop of crashes
            times.sort()
        else:
            unreplaced.append(gone)
    return unreplaced


def _role(client: Session | Departure) -> str:
    """A default name ends in the pid, which a restart changes."""
    return client.name.removesuffix(f"-{client.pid}")


def _unusual_pause(case: RuleContext, session: Session) -> float | None:
    """Learners do not count, nor does a client that wrote in one burst, as to load demonstrations."""
    wrote = session.items_in.last
    if wrote is None or case.now - wrote <= max(case.lease, _LONG_PAUSE * session.longest_pause):
        return None
    if session.items_out.total or session.open or wrote - session.first_write < case.lease / 3:
        return None
    return case.now - wrote


def _is_running(case: RuleContext) -> bool:
    sides = (side for figures in _resources(case, ("replay", "queue")) for side in figures["blocked"].values())
    return any(side["waiting"] or (side["idle"] is not None and side["idle"] < case.lease / 3) for side in sides)


def _resources(case: RuleContext, kinds: tuple[str, ...]) -> Iterator[Figures]:
    return (figures for kind in kinds for figures in case.figures[kind].values())
