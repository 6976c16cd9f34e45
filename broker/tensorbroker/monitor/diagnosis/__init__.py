"""Says what is wrong with a run, and what to change. docs/diagnosis.md gives the rules.

In any run one side waits for the other, so waiting alone is never a finding: a side must have stopped moving.
"""

from collections.abc import Iterable, Iterator

from tensorbroker.monitor.diagnosis import clients, flow, process
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext
from tensorbroker.monitor.diagnosis.names import NameSearch
from tensorbroker.monitor.resource_stats import Figures

CODES = (
    "journal_failing",
    "memory_full",
    "limit_near",
    "broker_saturated",
    "missing_name",
    "client_lost",
    "actor_silent",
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
        self._names = NameSearch(namespaces)
        self._found: list[Finding] = []

    def examine(self, context: RuleContext) -> Iterator[None]:
        """Takes a step for each resource."""
        if context.figures["finished"]:
            return
        self._note([*clients.lost(context), *clients.silent(context)], context)
        yield
        for missing in context.figures["missing"]:
            self._note(self._names.uncreated(context, missing), context, missing["kind"], missing["name"])
            yield
        for kind in "replay", "queue", "store", "weights":
            for name, figures in context.figures[kind].items():
                self._note(self._about(context, kind, name, figures), context, kind, name)
                yield

    def findings(self, namespace: str | None) -> list[Figures]:
        by_code: dict[str, list[Finding]] = {code: [] for code in CODES}
        for finding in *process.findings(self._broker, self._namespaces), *self._found:
            if namespace is None or finding.namespace in (None, namespace):
                by_code[finding.code].append(finding)
        return [finding._asdict() for found in by_code.values() for finding in found[:_MOST]]

    def _about(self, context: RuleContext, kind: str, name: str, figures: Figures) -> Iterator[Finding]:
        if figures.get("finished"):
            return
        if kind in ("replay", "queue"):
            rule = flow.table if kind == "replay" else flow.queue
            for finding in rule(context, name, figures):
                yield self._names.explained(context, finding, kind, name, figures)
        else:
            rule = flow.weights if kind == "weights" else self._names.unset
            yield from self._names.unwritten(context, kind, name, figures)
            yield from rule(context, name, figures)

    def _note(self, findings: Iterable[Finding], context: RuleContext, *resource: str) -> None:
        """Keeps a rule's findings, marked with their namespace and with the kind and name of their resource."""
        self._found += [Finding(code, message, context.namespace.name, *resource) for code, message, *_ in findings]
