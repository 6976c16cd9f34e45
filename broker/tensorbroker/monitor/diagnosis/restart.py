"""A broker that has lost its data. It knows of its earlier run only from the clients that come back."""

from collections.abc import Container, Iterator, Mapping, Sequence

from tensorbroker._errors import quote
from tensorbroker.core.resource import Context
from tensorbroker.monitor.diagnosis.context import Finding, duration, name_clients, several
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol import Session

_LEASES = 10  # It is reported for so many leases after a client's return.


def findings(
    core: Context, broker: Figures, namespaces: Container[str], sessions: Mapping[str, Sequence[Session]], now: float
) -> Iterator[Finding]:
    """Each of the `namespaces` whose run goes on gets one. If clients have only come back, the broker gets it."""
    if core.recovered:
        return
    started, oldest = core.tick_at(now - broker["uptime"]), now - _LEASES * broker["lease"]
    event = f"The broker restarted {duration(broker['uptime'])} ago"
    advice = "Check that --data-dir is the same folder." if broker["journal"] else "To keep data, pass --data-dir."
    returned: dict[str, list[Session]] = {}
    for namespace, present in sessions.items():
        back = [each for each in present if each.since is not None and each.since < started and each.joined > oldest]
        if back and core.removals.latest(namespace, "", "") < started:  # After a reset, nothing is missed.
            returned[namespace] = back
    at_work = {
        namespace: back
        for namespace, back in returned.items()
        if namespace in namespaces and any(each.worked for each in back)
    }
    for namespace, back in at_work.items():
        yield Finding(
            "data_lost",
            f"{event}, and has lost whatever namespace {quote(namespace)} held. It has "
            f"{several(len(back), 'client')} from before: {name_clients(back)}. Tables and queues start empty, and "
            f"weights and keys must be written again. {advice}",
            namespace,
        )
    if returned and not (at_work or broker["journal"]):
        yield Finding("data_lost", f"{event}, and has lost whatever it held. {advice}")
