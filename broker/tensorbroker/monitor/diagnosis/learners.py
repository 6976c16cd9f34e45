"""Learners that have stopped though nothing waits on them, and those whose updates are lost.

A pause and a hang look alike until one ends. So the first long pause is reported, and later ones only if far longer.
"""

from collections.abc import Iterable, Iterator

from tensorbroker.core.queue.queue import Queue
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Resource
from tensorbroker.monitor.connection_log import who
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext, duration, last, name_clients, several
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol import Session

_SILENT = 2 / 3  # A learner is reported after so many leases.
_UNWANTED = 3  # A consumer whose items nobody else wants gets so many leases.
_SKIPPED_CALLS = 3  # A few updates in a row may miss, as after a pause or a reset.


def is_pausing(context: RuleContext, resource: Resource) -> bool:
    """Whether its readers, who hold its writers up, are in a pause like those that they have come back from."""
    readers, least = resource.readers, context.lease / 3
    if isinstance(resource, Queue) and (since := resource.items.held_since):
        return context.is_usual(context.now - min(since.values()), resource.holds, least)
    quiet = readers.quiet(context.now)
    return bool(readers.clients and quiet and context.is_usual(quiet, readers.pauses, least))


def silent(context: RuleContext, resource: Resource) -> Iterator[Finding]:
    """With no limiter and no full queue, the actors go on as if all were well."""
    readers, writers, least = resource.readers, resource.writers, _SILENT * context.lease
    if readers.served is None or writers.served is None or writers.served - readers.served < context.lease / 3:
        return
    if (quiet := readers.quiet(context.now)) <= least:
        return
    if not readers.clients:
        if readers.served - readers.first < context.lease / 3:  # Someone only looked in.
            return
    elif context.is_usual(quiet, readers.pauses, least) or _reads_elsewhere(context, readers.clients):
        return
    if not ((writers.clients and context.is_writing(writers)) or readers.clients - writers.clients):
        return
    if readers.clients:
        advice = f"Still connected: {name_clients(_in_order(readers.clients))}. Look for a learner that hangs."
    else:
        advice = "No learner is connected: start it again, or stop the actors."
    event, write = ("sample", "insert") if resource.kind == "replay" else ("delivery", "put")
    yield Finding(
        "learner_silent",
        f"The learner has stopped reading {resource}: the last {event} was {duration(context.now - readers.served)} "
        f"ago, and the last {write} {duration(context.now - writers.served)} ago. {advice}",
    )


def stuck(context: RuleContext, queue: Queue, figures: Figures) -> Iterator[Finding]:
    """A consumer's own thread sends its heartbeats, so one that hangs keeps its lease, and with it its items."""
    least, since = _SILENT * context.lease, queue.items.held_since
    holds = {session: context.now - began for session, began in since.items() if context.now - began > least}
    if not holds:
        return
    waiting = queue.wait_queues.everyone()
    asking = {request.session for request in waiting if request.verb == "get"}
    # An iterator asks ahead whatever its loop is doing, but a plain get shows that its caller is alive.
    alive = {request.session for request in waiting if request.verb == "get" and request.args.get("consumer") is None}
    is_wanted = figures["idle_consumers"] or queue.writers.waiting
    hung = [
        session
        for session, held in holds.items()
        if session not in alive
        and not context.is_usual(held, queue.holds, least)
        and (is_wanted or session not in asking or held > _UNWANTED * context.lease)
    ]
    if hung:
        hung.sort(key=since.__getitem__)
        count = sum(map(queue.items.count_held_by, hung))
        yield Finding(
            "consumer_stuck",
            f"{several(len(hung), 'consumer')} stopped while holding {several(count, 'item')} of {queue}: "
            f"{name_clients(hung)}, still connected, with nothing acknowledged for {duration(holds[hung[0]])}; "
            f"{last(figures['blocked']['read'], 'delivery')}. Look for a consumer that hangs, or that never "
            "acknowledges. Stopping it gives its items to others.",
        )


def skipping(context: RuleContext, table: Table) -> Iterator[Finding]:
    skips = table.skips
    if skips is None or (skips.calls < _SKIPPED_CALLS and table.updates.total):
        return
    if context.now - skips.first > context.lease / 3 and context.now - skips.last < 2 * context.lease:
        if skips.evicted:
            why = "The items are evicted before their updates come: raise capacity, or update sooner."
        else:
            why = "The ids are not this table's: pass the ids of its own samples, unchanged."
        yield Finding(
            "updates_skipped",
            f"Every update of {table} has been skipped for {duration(context.now - skips.first)}, so its priorities "
            f"and fields stay as they were: {several(skips.items, 'item')}, the latest from {who(skips.sender)}. {why}",
        )


def _reads_elsewhere(context: RuleContext, readers: Iterable[Session]) -> bool:
    """A learner may turn to a table of demonstrations, or to a queue of scores, only now and then."""
    drawn = (session.items_out.last for session in readers)
    return any(when is not None and context.now - when <= _SILENT * context.lease for when in drawn)


def _in_order(clients: Iterable[Session]) -> list[Session]:
    return sorted(clients, key=lambda session: session.joined)
