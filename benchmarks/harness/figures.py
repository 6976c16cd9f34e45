"""What a benchmark is given, and what it gives back."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")

_FLAT = 0.05


class Effort(NamedTuple):
    runs: int
    quick: bool

    def pick(self, full: T, *, quick: T) -> T:
        return quick if self.quick else full


class Headline(NamedTuple):
    """One of the ratios that the chart shows."""

    title: str
    rivals: Sequence[str]
    ratios: Sequence[float]


class Row(NamedTuple):
    figure: str
    measured: str
    target: str = ""
    met: bool | None = None
    headline: Headline | None = None


class Skipped(Exception):
    """This machine lacks something that the benchmark needs."""


def spread(ratios: Sequence[float]) -> str:
    return f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def per_second(rate: float) -> str:
    return f"{rate:,.0f}/s" if rate >= 100 else f"{rate:.3g}/s"


def flat(figure: str, first: int, last: int) -> Row:
    """Judges two readings of resident memory."""
    growth = last / first - 1
    measured = f"{growth:+.1%}: {first / 1e6:,.1f} MB, then {last / 1e6:,.1f} MB"
    return Row(figure, measured, f"flat: at most {_FLAT:+.0%}", growth <= _FLAT)
