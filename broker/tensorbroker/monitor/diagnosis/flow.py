"""Tables, queues and weights that have stopped moving."""

from collections.abc import Iterator

from tensorbroker._errors import quote
from tensorbroker.core.queue.queue import Queue
from tensorbroker.core.replay.table import Table
from tensorbroker.core.weights import Weights
from tensorbroker.monitor.diagnosis import learners
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext, duration, last, name_clients, several, size
from tensorbroker.monitor.resource_stats import Figures, lag_of
from tensorbroker.protocol.steps import are_all_short, why_no_window

_LONGEST_WARM_UP = 120  # A table that needs more leases than this to reach min_size is reported.
_NO_INSERT = 0.4  # A warm-up has stopped after so many leases without an insert.
_STALE = 2  # Weights are stale after so many leases.
_OVERDUE = 10  # A version is overdue after so many times the mean interval between publishes.


def table(context: RuleContext, table: Table, figures: Figures) -> Iterator[Finding]:
    name, read, write = table.name, figures["blocked"]["read"], figures["blocked"]["write"]
    yield from learners.skipping(context, table)
    if _lacks_windows(context, figures):
        yield Finding(
            "no_windows",
            f"Replay {quote(name)} holds {several(figures['size'], 'step')}, but no window to sample: "
            f"{why_no_window(figures['windows'], figures['evictions'] > 0)}.",
        )
    elif figures["inserts"] < figures["min_size"]:
        if trouble := _warm_up(context, table, figures):
            remedy = ", or lower min_size" if figures["min_size"] > 1 else ""
            yield Finding(
                "below_min_size",
                f"Replay {quote(name)} holds {figures['size']:,} of min_size {figures['min_size']:,}, and its learner "
                f"has waited {duration(read['stalled'])}; {trouble}{remedy}.",
            )
    # With a balance of 0 or more, it is another shard that lacks the items.
    elif (figures["balance"] or 0) < 0 and _is_starved(context, table, figures):
        yield Finding(
            "learner_starved",
            f"The learner is starved: replay {quote(name)} has served no sample for {duration(read['stalled'])}. "
            f"{_limiter(figures, 'ahead of')}; {last(write, 'insert')}. Check that the actors are running, add "
            "actors, or raise samples_per_insert.",
        )
    elif figures["balance"] is None or not context.is_stalled(write):
        yield from learners.silent(context, table)
    elif not learners.is_pausing(context, table):
        yield Finding(
            "limiter_holds_actors",
            f"Actors are held by the rate limiter: replay {quote(name)} has taken no insert for "
            f"{duration(write['stalled'])}. {_limiter(figures, 'behind')}; {last(read, 'sample')}. Check that the "
            "learner is running, lower samples_per_insert, or raise slack.",
        )


def queue(context: RuleContext, queue: Queue, figures: Figures) -> Iterator[Finding]:
    name, read, write = queue.name, figures["blocked"]["read"], figures["blocked"]["write"]
    yield from (stuck := list(learners.stuck(context, queue, figures)))
    if _is_starved(context, queue, figures):
        yield Finding(
            "learner_starved",
            f"The learner is starved: queue {quote(name)} has delivered nothing for {duration(read['stalled'])}. "
            f"It has {several(figures['size'] - figures['leased'], 'item')} ready and {figures['leased']:,} leased; "
            f"{last(write, 'put')}. {_feeding(context, queue, figures)}",
        )
    if not context.is_stalled(write):
        yield from () if stuck else learners.silent(context, queue)
    elif not learners.is_pausing(context, queue):
        limit, usage = _fullness(queue, figures)
        yield Finding(
            "queue_full",
            f"Actors are held by a full queue: queue {quote(name)} has taken no put for {duration(write['stalled'])}. "
            f"It holds {usage}, with {figures['leased']:,} leased; {last(read, 'delivery')}. Check that the learner "
            f"is running and acknowledges what it gets, raise {limit}, or pass on_full='drop_oldest'.",
        )


def _is_starved(context: RuleContext, resource: Table | Queue, figures: Figures) -> bool:
    """A learner that only prefetches is not starved, but one that is between two timed waits is."""
    read, writers = figures["blocked"]["read"], resource.writers
    if writers.clients and context.is_usual(read["stalled"], writers.pauses, context.lease / 3):
        return False  # Its actors have taken about as long over a rollout before.
    return context.is_stalled(read) and bool(figures["idle_consumers"] or not read["waiting"])


def _lacks_windows(context: RuleContext, figures: Figures) -> bool:
    """One short episode says little, and nor does a table that is still filling."""
    windows, is_stalled = figures["windows"], context.is_stalled(figures["blocked"]["read"])
    if not windows or windows["count"]:
        return False
    if are_all_short(windows):
        return bool(is_stalled or windows["ended_episodes"] > 1)
    return is_stalled and figures["inserts"] >= figures["min_size"]


def _warm_up(context: RuleContext, table: Table, figures: Figures) -> str | None:
    """Why a table will not reach `min_size`, if it will not."""
    read, write = figures["blocked"]["read"], figures["blocked"]["write"]
    if write["idle"] is None:
        has_stopped = context.is_stalled(read)
    else:
        has_stopped = read["stalled"] > context.lease / 10 and not context.is_writing(table.writers, _NO_INSERT)
    if has_stopped:
        return f"{last(write, 'insert')}. Check that the actors are running and insert into this table"
    if not context.is_stalled(read):
        return None
    remaining = figures["ready_in"] or 0
    # The rate is reliable only once the table is a lease old.
    if remaining > _LONGEST_WARM_UP * context.lease and figures["oldest_age"] > context.lease:
        rate = (figures["min_size"] - figures["inserts"]) / remaining
        return f"at {rate:,.1f} inserts a second it needs {duration(remaining)} more. Add actors"
    return None


def _limiter(figures: Figures, side: str) -> str:
    return (
        f"Sampling is {abs(figures['balance']):,.0f} samples {side} samples_per_insert "
        f"{figures['samples_per_insert']:g}, with slack {figures['slack']:,.0f}"
    )


def _feeding(context: RuleContext, queue: Queue, figures: Figures) -> str:
    idle, stale = figures["blocked"]["write"]["idle"], figures["dropped"]["stale"]
    if stale and idle is not None and idle < context.lease / 3:
        return f"It has dropped {several(stale, 'item')} as stale: have the actors load new weights, or raise max_lag."
    since = queue.items.held_since
    if holders := sorted(
        (each for each in since if context.now - since[each] > context.lease / 3), key=since.__getitem__
    ):
        return f"Check on the consumers that hold items and have acknowledged none lately: {name_clients(holders)}."
    return "Check that the actors are running, add actors, or ask for a smaller batch."


def _fullness(queue: Queue, figures: Figures) -> tuple[str, str]:
    """The limit that a full queue has met, and its usage."""
    if figures["capacity"] is not None and figures["size"] >= figures["capacity"]:
        return "capacity", f"{figures['size']:,} of capacity {figures['capacity']:,}"
    held = f"{several(figures['size'], 'item')} in {size(figures['payload_bytes'])}"
    budget = queue.budget.tightest(lambda each: each.spare(20))
    if budget is budget.whole:
        flag, lack = "--max-memory", "the broker has no memory for more"
    else:
        flag, lack = "--quota", f"its namespace has {size(budget.used)} of its quota of {size(budget.limit)}"
    if figures["max_bytes"] is None:
        return flag, f"{held}, and {lack}"
    return f"max_bytes or {flag}", f"{held} of max_bytes {size(figures['max_bytes'])}"


def weights(context: RuleContext, weights: Weights, figures: Figures) -> Iterator[Finding]:
    """Only clients that produce data count: an evaluator may keep one version for as long as it likes."""
    name = weights.name
    overdue, lagging = _is_overdue(context, weights, figures), figures["lag_seconds"] > _STALE * context.lease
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
    lags = {session: lag_of(session, weights, name, context.now) for session in actors}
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


def _is_overdue(context: RuleContext, weights: Weights, figures: Figures) -> bool:
    """Weights that were published once or twice may be meant to stay, as a frozen teacher's are."""
    if figures["publishes"] < 3 or context.is_writing(weights.writers, _STALE):
        return False
    return bool(figures["version_age"] > _OVERDUE * figures["publish_interval"])
