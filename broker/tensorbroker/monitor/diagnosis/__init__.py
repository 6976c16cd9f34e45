"""Says what is wrong with a run, and what to change. docs/troubleshooting.md gives the rules.

In any run one side waits for the other, so waiting alone is never a finding: a side must have stopped moving.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from tensorbroker.core.queue.queue import Queue
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Context
from tensorbroker.core.weights import Weights
from tensorbroker.monitor.diagnosis import clients, flow, names, process, restart
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol import Session

CODES = (
    "unknown_namespace",  # Only a query for that namespace gets this.
    "journal_failing",
    "data_lost",
    "memory_full",
    "quota_full",
    "limit_near",
    "broker_saturated",
    "missing_name",
    "never_read",
    "client_lost",
    "actor_silent",
    "consumer_stuck",
    "learner_silent",
    "updates_skipped",
    "no_windows",
    "below_min_size",
    "learner_starved",
    "limiter_holds_actors",
    "queue_full",
    "weights_stale",
    "upstream_unreachable",  # Only a relay reports this.
)
"""Causes come before their symptoms."""

_MOST = 20  # At most so many findings of one code are reported.


class Diagnosis:
    """The findings of one collector's pass, which the loop's thread owns."""

    def __init__(self, broker: Figures, namespaces: dict[str, Figures]) -> None:
        """`namespaces` must be complete before the first is examined."""
        self._broker, self._namespaces = broker, namespaces
        self._names = names.NameSearch(namespaces)
        self._found: list[Finding] = []

    def examine(self, context: RuleContext) -> Iterator[None]:
        """Takes a step for each resource."""
        if context.figures["finished"]:
            return
        self._note(process.quota(context.namespace.name, context.figures), context)
        self._note([*clients.lost(context), *clients.silent(context)], context)
        yield
        for missing in context.figures["missing"]:
            self._note(self._names.uncreated(context, missing), context, missing["kind"], missing["name"])
            yield
        for kind in "replay", "queue", "store", "weights":
            for name, figures in context.figures[kind].items():
                self._note(self._about(context, kind, name, figures), context, kind, name)
                yield

    def note_restart(self, core: Context, sessions: Mapping[str, Sequence[Session]], now: float) -> None:
        self._found += restart.findings(core, self._broker, self._namespaces, sessions, now)

    def elsewhere(self, namespace: str | None) -> int:
        """How many findings a query for one namespace leaves out."""
        return 0 if namespace is None else sum(found.namespace not in (None, namespace) for found in self._found)

    def findings(self, namespace: str | None, in_use: Collection[str], *, is_hidden: bool) -> list[Figures]:
        """The namespaces `in_use` have clients, though they may hold nothing. A key may hide the one asked for."""
        by_code: dict[str, list[Finding]] = {code: [] for code in CODES}
        if not (namespace is None or namespace in self._namespaces or namespace in in_use):
            by_code["unknown_namespace"].append(names.unknown(namespace, self._namespaces, is_hidden=is_hidden))
        for finding in *process.findings(self._broker, self._namespaces), *self._found:
            if namespace is None or finding.namespace in (None, namespace):
                by_code[finding.code].append(finding)
        return [finding._asdict() for found in by_code.values() for finding in found[:_MOST]]

    def _about(self, context: RuleContext, kind: str, name: str, figures: Figures) -> Iterator[Finding]:
        resource = context.namespace.resources.get((kind, name))
        if resource is None or figures.get("finished"):  # It may have been removed since it was counted.
            return
        if isinstance(resource, Table | Queue):
            if isinstance(resource, Table):
                found = flow.table(context, resource, figures)
            else:
                found = flow.queue(context, resource, figures)
                yield from self._names.unpublished(context, resource)
            yield from self._names.unread(context, resource, figures)
            yield from (self._names.explained(context, finding, kind, name, figures) for finding in found)
            return
        yield from self._names.unwritten(context, kind, name, figures)
        if isinstance(resource, Weights):
            yield from flow.weights(context, resource, figures)
        else:
            yield from self._names.unset(context, name, figures)

    def _note(self, findings: Iterable[Finding], context: RuleContext, *resource: str) -> None:
        """Keeps a rule's findings, marked with their namespace and with the kind and name of their resource."""
        self._found += [Finding(code, message, context.namespace.name, *resource) for code, message, *_ in findings]
