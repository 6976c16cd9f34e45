"""Ape-X's Atari load for five minutes, from `tensorbroker bench` over TCP.

360 connections, multiplexed in a few processes, replay recorded and stamped Pong frames at 12,500 transitions a second
into a table of 2 million. A learner takes 19 batches of 512 a second and updates their priorities, and a model the
size of the dueling Nature network is published every 3 s and loaded by each actor process. Memory is flat if the
broker's resident set never rises much above what it was when the table first filled.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import tensorbroker as tb
from benchmarks.harness.figures import Effort, Row, flat
from benchmarks.harness.workloads import recording

_FULL = {"connections": 360, "rate": 12_500, "seconds": 300, "capacity": 2_000_000, "batches": 19, "weights-mb": 13.2}
_QUICK = {"connections": 8, "rate": 1000, "seconds": 2, "capacity": 500, "batches": 2, "weights-mb": 1}


def run(effort: Effort) -> Iterator[Row]:
    report = _generate(effort.pick(_FULL, quick=_QUICK))
    plan, inserts, batches = report["plan"], report["inserts"], report["batches"]
    weights, broker = report["weights"], report["broker"]
    actors = f"{plan['connections']} connections in {plan['processes']} processes"
    yield _keeps_up(f"transitions from {actors}", inserts["rate"], plan["rate"])
    yield _keeps_up("batches of 512", batches["rate"], plan["batches"])
    yield Row(
        "weights loaded", str(weights["loaded"]), str(weights["offered"]), weights["loaded"] == weights["offered"]
    )
    yield Row("writes lost", f"{report['lost']:,}, with {inserts['sent']:,} transitions sent", "0", not report["lost"])
    if broker["rss_full"] is None:
        yield Row("broker memory", "the table never filled", "flat", False)
    else:
        yield flat("broker memory, from full to its peak", broker["rss_full"], broker["rss_peak"])
    yield Row("broker CPU", f"{broker['cores']:.1%} of a core")
    for figure, times in ("wait for a batch", batches["ms"]), ("insert acknowledged", inserts["ms"]):
        yield Row(figure, ", ".join(f"{rank} {value:,.2f} ms" for rank, value in times.items()))


def _generate(load: dict[str, Any]) -> dict[str, Any]:
    with tb.serve() as broker:
        flags = [f"--{name}={value}" for name, value in {**load, "data": recording("pong")}.items()]
        command = [sys.executable, "-m", "tensorbroker", "bench", "--connect", broker.address, "--json", *flags]
        done = subprocess.run(command, stdout=subprocess.PIPE)
    if not done.stdout:
        done.check_returncode()
    return dict(json.loads(done.stdout))


def _keeps_up(figure: str, rate: float, asked: float) -> Row:
    return Row(figure, f"{rate:,.1f}/s", f"{asked:,g}/s, within 1%", rate >= 0.99 * asked)
