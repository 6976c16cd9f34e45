"""Findings about the broker itself, and about a namespace's share of it."""

from collections.abc import Iterator

from tensorbroker._errors import quote
from tensorbroker.monitor.diagnosis.context import Finding, several, size
from tensorbroker.monitor.resource_stats import Figures
from tensorbroker.protocol import KINDS

_NEARLY = 0.9


def findings(broker: Figures, namespaces: dict[str, Figures]) -> Iterator[Finding]:
    if broker["journal"] and (error := broker["journal"]["error"]):
        yield Finding("journal_failing", f"Writes are refused, because {error}. Free or mend that disk.")
    if broker["bytes"] >= _NEARLY * broker["max_memory"]:
        yield Finding(
            "memory_full",
            f"Memory is nearly full: {size(broker['bytes'])} of max_memory {size(broker['max_memory'])} is in use"
            f"{_largest(namespaces)}. At the limit, puts wait and other writes fail. Raise --max-memory, lower "
            "capacities, or reset namespaces that are done with.",
        )
    for limit in "clients", "resources":
        if broker[limit] >= _NEARLY * (most := broker[f"max_{limit}"]):
            yield Finding(
                "limit_near",
                f"The broker has {broker[limit]:,} of the {most:,} {limit} that it allows, and will refuse more. "
                f"Remove those that are done with, or raise --limit {limit}=N.",
            )
    if (loop := broker["loop"])["busy"] >= _NEARLY:
        yield Finding(
            "broker_saturated",
            f"The broker's core is saturated: its loop is busy {loop['busy']:.0%} of the time, for "
            f"{several(broker['clients'], 'client')}, and a turn takes up to {loop['max_latency'] * 1000:,.0f} ms. "
            "Send fewer and larger batches, give the broker a core of its own, or shard tables over several brokers.",
        )


def quota(name: str, figures: Figures) -> Iterator[Finding]:
    if figures["quota"] is not None and figures["bytes"] >= _NEARLY * figures["quota"]:
        state = "is over its quota" if figures["bytes"] > figures["quota"] else "is nearly full"
        yield Finding(
            "quota_full",
            f"The namespace {state}: {size(figures['bytes'])} of its quota of {size(figures['quota'])} is in use"
            f"{_largest({name: figures})}. At the quota, puts wait and other writes fail. Raise --quota, lower "
            "capacities, or delete what is done with.",
        )


def _largest(namespaces: dict[str, Figures]) -> str:
    shares = (
        (figures["bytes"], kind, name, namespace)
        for namespace, held in namespaces.items()
        for kind in KINDS
        for name, figures in held[kind].items()
    )
    most, kind, name, namespace = max(shares, default=(0, "", "", ""))
    return f", {size(most)} of it by {kind} {quote(name)} of namespace {quote(namespace)}" if most else ""
