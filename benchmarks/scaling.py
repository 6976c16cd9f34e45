"""Whether the broker's work follows the data, and not the number of actors.

4 or 1,000 real clients, in four processes, insert equal shares of 50,000 small transitions a second in batches of 50.
Each is subscribed to 70 KB of weights, published every 3 s, and looks for a new version before every insert. The
broker's CPU time is read over 6 s after a warm-up, the two crowds taking turns, and then over 21 s, which is two rounds
of heartbeats, in which the 1,000 stay connected and idle. The first release, with its own clients and its own broker,
takes its turn after each crowd.
"""

import statistics
from collections.abc import Iterator

from benchmarks.harness import peers, release
from benchmarks.harness.figures import Effort, Row, spread
from benchmarks.systems.crowd import RATE

_FEW = 4
_TODAY, _RELEASED = "crowd", "released crowd"
_TARGET_RATIO, _TARGET_RELEASE, _TARGET_IDLE = 1.3, 0.5, 0.03

Runs = list[dict[str, float]]


def run(effort: Effort) -> Iterator[Row]:
    many, busy_seconds, idle_seconds = effort.pick((1000, 6, 21), quick=(20, 0.5, 0.5))
    versions = [_TODAY, _RELEASED]
    if reason := release.why_missing():
        print(f"Skipped the comparison with the release: {reason}.\n")
        versions.remove(_RELEASED)
    runs: dict[tuple[int, str], Runs] = {(actors, version): [] for actors in (_FEW, many) for version in versions}
    for index in range(effort.runs):
        for (actors, version), figures in runs.items():
            rest = f"+{idle_seconds}" if (index, actors, version) == (0, many, _TODAY) else ""
            figures.append(peers.measure(version, f"{actors}{rest}", busy_seconds, index, offline=False))

    slowest = min(figures["rate"] for side in runs.values() for figures in side)
    yield Row("the lowest rate of any run", f"{slowest:,.0f}/s", f"{RATE:,}/s, within 5%", slowest >= 0.95 * RATE)
    title = "broker CPU for an item"
    ratio, measured = _compare(runs[many, _TODAY], runs[_FEW, _TODAY])
    yield Row(f"{title}, {many:,} actors over {_FEW}", measured, f"at most {_TARGET_RATIO}x", ratio <= _TARGET_RATIO)
    if _RELEASED in versions:
        ratio, measured = _compare(runs[many, _TODAY], runs[many, _RELEASED])
        target = f"under {_TARGET_RELEASE}x"
        yield Row(f"{title}, {many:,} actors, over the release's", measured, target, ratio < _TARGET_RELEASE)
        _, measured = _compare(runs[_FEW, _TODAY], runs[_FEW, _RELEASED])
        yield Row(f"{title}, {_FEW} actors, over the release's", measured)
    idle = runs[many, _TODAY][0]["idle"]
    yield Row(f"broker CPU, {many:,} idle", f"{idle:.2%} of a core", f"under {_TARGET_IDLE:.0%}", idle < _TARGET_IDLE)


def _compare(above: Runs, below: Runs) -> tuple[float, str]:
    """The median ratio of the two sides' CPU for an item, and its description."""
    ratios = [one["cost"] / other["cost"] for one, other in zip(above, below, strict=True)]
    costs = (statistics.median(figures["cost"] for figures in side) for side in (above, below))
    return statistics.median(ratios), f"{spread(ratios)}: {', '.join(f'{cost:.2f} µs' for cost in costs)}"
