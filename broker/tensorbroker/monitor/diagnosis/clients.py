"""Clients that were lost, and actors that are there but have stopped."""

import bisect
from collections import defaultdict
from collections.abc import Iterator

from tensorbroker.monitor.connection_log import Departure, how
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext, duration, name_clients, several
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol import KINDS, Session

_LOSS_LEASES = 10  # A lost client is reported for so many leases.
_LONG_PAUSE = 4  # A pause is unusual once it is so many times the actor's longest before.


def lost(context: RuleContext) -> Iterator[Finding]:
    suspects = [
        gone
        for gone in reversed(context.departed)
        if gone.worked
        and gone.reason in ("crashed", "disconnected", "silent")
        and context.now - gone.at < _LOSS_LEASES * context.lease
    ]
    if not suspects:
        return
    # The run began, or was last reset, when its oldest resource was made.
    began = context.now - max((figures["age"] for figures in _resources(context, KINDS)), default=0)
    if unreplaced := _unreplaced(context, [gone for gone in suspects if gone.at > began]):
        latest = unreplaced[0]
        sought = "the traceback" if latest.error else "a crash or a kill for memory, check its host's network"
        yield Finding(
            "client_lost",
            f"The run has lost {several(len(unreplaced), 'client')}: {name_clients(unreplaced)}. "
            f"{'It' if len(unreplaced) == 1 else 'The latest'} {how(latest.reason, latest.error)}, "
            f"{duration(context.now - latest.at)} ago. Look in its log for {sought}, and start it again.",
        )


def silent(context: RuleContext) -> Iterator[Finding]:
    """A client's own thread sends its heartbeats, so an actor whose environment hangs stays connected."""
    stopped = [(pause, session) for session in context.sessions if (pause := _unusual_pause(context, session))]
    if stopped and _is_running(context):
        stopped.sort(key=lambda entry: -entry[0])
        yield Finding(
            "actor_silent",
            f"{several(len(stopped), 'actor')} went silent: {name_clients([session for _, session in stopped])}, still "
            f"connected, with nothing written for up to {duration(stopped[0][0])} while the run goes on. The broker is "
            "not holding anything up: look for an environment that hangs, or close a client that is done.",
        )


def _unreplaced(context: RuleContext, losses: list[Departure]) -> list[Departure]:
    """A client of the same name that connected later makes up for the losses before it, though for one at a time."""
    arrivals: dict[str, list[float]] = defaultdict(list)  # The earliest arrival is first.
    for session in context.sessions:
        arrivals[_role(session)].append(session.joined)
    for done in context.departed:
        if done.reason == "closed":  # A script that was run again has made up for its crash, though it has ended.
            bisect.insort(arrivals[_role(done)], done.at - done.connected_seconds)
    unreplaced = []
    for gone in losses:
        joined, died = gone.at - gone.connected_seconds, gone.at - (context.lease if gone.reason == "silent" else 0)
        if (times := arrivals[_role(gone)]) and times[-1] > max(joined, died):
            times[-1] = joined  # The lost client in turn replaces an earlier one, as in a loop of crashes.
            times.sort()
        else:
            unreplaced.append(gone)
    return unreplaced


def _role(client: Session | Departure) -> str:
    """A default name ends in the pid, which a restart changes."""
    return client.name.removesuffix(f"-{client.pid}")


def _unusual_pause(context: RuleContext, session: Session) -> float | None:
    """Learners do not count, nor does a client that wrote in one burst, as to load demonstrations."""
    wrote = session.items_in.last
    if wrote is None or context.now - wrote <= max(context.lease, _LONG_PAUSE * session.longest_pause):
        return None
    if session.items_out.total or session.open or wrote - session.first_write < context.lease / 3:
        return None
    return context.now - wrote


def _is_running(context: RuleContext) -> bool:
    sides = (side for figures in _resources(context, ("replay", "queue")) for side in figures["blocked"].values())
    return any(side["waiting"] or (side["idle"] is not None and side["idle"] < context.lease / 3) for side in sides)


def _resources(context: RuleContext, kinds: tuple[str, ...]) -> Iterator[Figures]:
    return (figures for kind in kinds for figures in context.figures[kind].values())
