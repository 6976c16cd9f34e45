"""Says what is wrong with a run, and what to change. docs/diagnosis.md gives the rules.

In any run one side waits for the other, so waiting alone is never a finding: a side must have stopped moving.
"""

from collections.abc import Iterable, Iterator

from tensorbroker.monitor.diagnosis import clients, flow, process, weights
from tensorbroker.monitor.diagnosis.context import Finding, RuleContext
from tensorbroker.monitor.diagnosis.names import Directory
from tensorbroker.monitor.resource_stats import Figures

CODES = (
    "journal_failing",
    "memory_full",
    "limit_near",
    "broker_saturated",
    "missing_name",
    "client_lost",
    "actor_silent",
    "below_min_size",
    "learner_starved",
    "limiter_holds_actors",
    "queue_full",
    "weights_stale",
    "upstream_unreachable",  # of a relay
)
"""Causes come before their symptoms."""

_MOST = 20  # findings of one code


class Diagnosis:
    def __init__(self, broker: Figures, namespaces: dict[str, Figures]) -> None:
        """`namespaces` must be complete before the first is examined."""
        self._broker, self._namespaces = broker, namespaces
        self._directory = Directory(namespaces)
        self._found: list[Finding] = []

    def examine(self, case: RuleContext) -> Iterator[None]:
        """Takes a step for each resource."""
        if case.figures["finished"]:
            return
        self._note(clients.lost(case), clients.silent(case))
        yield
        for missing in case.figures["missing"]:
            self._note(self._directory.uncreated(case, missing))
            yield
        for kind in "replay", "queue", "store", "weights":
            for name, figures in case.figures[kind].items():
                self._note(self._about(case, kind, name, figures))
                yield

    def findings(self, namespace: str | None) -> list[Figures]:
        by_code: dict[str, list[Finding]] = {code: [] for code in CODES}
        for finding in *process.findings(self._broker, self._namespaces), *self._found:
            if namespace is None or finding.namespace in (None, namespace):
                by_code[finding.code].append(finding)
        return [finding._asdict() for found in by_code.values() for finding in found[:_MOST]]

    def _about(self, case: RuleContext, kind: str, name: str, figures: Figures) -> Iterator[Finding]:
        if kind in ("replay", "queue"):
            for finding in (flow.table if kind == "replay" else flow.queue)(case, name, figures):
                yield self._directory.explained(case, finding, figures)
        else:
            yield from self._directory.unwritten(case, kind, name, figures)
            yield from (weights.stale if kind == "weights" else self._directory.unset)(case, name, figures)

    def _note(self, *rules: Iterable[Finding]) -> None:
        for found in rules:
            self._found += found
