"""Figures as people read them. A figure that the broker does not have is empty."""

from collections.abc import Callable

from rich.filesize import decimal


def count(amount: float) -> str:
    return f"{amount:,.0f}"


def number(amount: float | None) -> str:
    if amount is None:
        return ""
    return count(amount) if 100 <= amount < 1e12 else f"{amount:.3g}"


def size(amount: float) -> str:
    return decimal(round(amount)) if amount >= 999.5 else f"{amount:.0f} B"


def percent(share: float) -> str:
    return f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if 0 < seconds < 0.9995:
        return f"{round(seconds * 1000, 2):.3g} ms"
    if seconds < 120:
        return f"{seconds:.2g} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def of(used: float, limit: float | None, unit: Callable[[float], str] = count) -> str:
    """A usage, beside its limit if it has one."""
    return f"{unit(used)} of {unit(limit)}" if limit else unit(used)
