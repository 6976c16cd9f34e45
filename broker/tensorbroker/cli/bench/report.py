"""The figures of a run, as a dict and as text. docs/load-generator.md lists the keys."""

import dataclasses
import time
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from rich.filesize import decimal

import tensorbroker as tb
from tensorbroker.cli.bench.plan import BATCH_SIZE, TABLE, LoadPlan
from tensorbroker.cli.bench.roles import Measurements


class Reading(NamedTuple):
    """The broker's own figures at one moment."""

    at: float
    broker: dict[str, Any]
    table: dict[str, Any]

    @classmethod
    def of(cls, stats: dict[str, Any], namespace: str, since: Self | None = None) -> Self:
        table = stats["namespaces"].get(namespace, {}).get("replay", {}).get(TABLE)
        if table is None or (since is not None and stats["broker"]["pid"] != since.broker["pid"]):
            raise tb.Error("the broker was restarted, or the table deleted, during the run")
        return cls(time.monotonic(), stats["broker"], table)


def summarize(plan: LoadPlan, measured: Measurements, readings: Sequence[Reading]) -> dict[str, Any]:
    first, last = readings[0], readings[-1]
    seconds = last.at - first.at
    sent, counted = len(measured.inserts) * plan.insert_size, last.table["inserts"]
    updates, updated = len(measured.batches) * BATCH_SIZE, last.table["updates"] + last.table["skipped_updates"]
    full = next((reading for reading in readings if reading.table["size"] >= plan.capacity), None)
    return {
        "plan": {**dataclasses.asdict(plan), "processes": plan.processes},
        "seconds": seconds,
        "inserts": {"sent": sent, "counted": counted, "rate": sent / seconds, "ms": _percentiles(measured.inserts)},
        "batches": {
            "taken": len(measured.batches),
            "rate": len(measured.batches) / seconds,
            "ms": _percentiles(measured.batches),
        },
        "priorities": {"sent": updates, "counted": updated},
        "weights": {"published": plan.versions, "loaded": measured.loads, "offered": plan.versions * plan.processes},
        "lost": abs(sent - counted) + abs(updates - updated),
        "broker": {
            "cores": (last.broker["cpu_seconds"] - first.broker["cpu_seconds"]) / seconds,
            "rss_start": first.broker["rss_bytes"],
            "rss_full": None if full is None else full.broker["rss_bytes"],
            "rss_peak": max(reading.broker["rss_bytes"] for reading in readings),
            "rss_end": last.broker["rss_bytes"],
        },
    }


def as_text(report: dict[str, Any]) -> str:
    plan, inserts, batches = report["plan"], report["inserts"], report["batches"]
    weights, broker, priorities = report["weights"], report["broker"], report["priorities"]["sent"]
    moments = {"start": "at the start", "full": "once full", "peak": "at most", "end": "at the end"}
    memory = [f"{decimal(broker[f'rss_{key}'])} {when}" for key, when in moments.items() if broker[f"rss_{key}"]]
    lines = {
        "load": f"{plan['connections']:,} connections in {plan['processes']} processes for {report['seconds']:.1f} s",
        "inserts": f"{inserts['rate']:,.0f} transitions/s of {plan['rate']:,.0f} asked for",
        "  acknowledged": _milliseconds(inserts["ms"]),
        "batches": plan["batches"] and f"{batches['rate']:,.1f}/s of {plan['batches']:,g} asked for",
        "  waited": _milliseconds(batches["ms"]),
        "weights": weights["published"]
        and f"{weights['published']:,} published; {weights['loaded']:,} loads of {weights['offered']:,} possible",
        "lost": f"{report['lost']:,} of {inserts['sent']:,} transitions and {priorities:,} priorities",
        "broker CPU": f"{broker['cores']:.1%} of a core",
        "broker memory": ", ".join(memory),
    }
    return "\n".join(f"{label:16}{text}" for label, text in lines.items() if text)


def _percentiles(seconds: Sequence[float]) -> dict[str, float]:
    ranks = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
    return {name: 1000 * float(np.percentile(seconds, rank)) for name, rank in ranks.items() if seconds}


def _milliseconds(percentiles: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:,.2f} ms" for name, value in percentiles.items())
