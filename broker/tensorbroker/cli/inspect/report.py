"""What `inspect` prints."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.filesize import decimal

from tensorbroker._errors import quote
from tensorbroker.cli.inspect.sources import Inspected, Resource
from tensorbroker.cli.options import printable

_MOST_FIELDS = 40


def preview(source: Inspected, resource: Resource, items: int) -> dict[str, str]:
    """The first few items, abridged: a table's by column, anything else's by leaf."""
    shown: dict[str, str] = {}
    for page in source.pages(resource, items):
        for path, data in page[:_MOST_FIELDS]:
            shown.setdefault("/".join(path), _abridged(data))
    return shown


def lines(findings: dict[str, Any]) -> Iterator[str]:
    for resource in findings["resources"]:
        size = f"version {resource['version']}" if "version" in resource else f"{resource['size']:,} items"
        yield (
            f"{resource['kind']} {resource['name']!r} in namespace {resource['namespace']!r}: "
            f"{size}, {decimal(resource['bytes'])}"
        )
        sections = {
            "settings": [f"{name}={value!r}" for name, value in resource["settings"].items() if value is not None],
            "fields": [f"{printable(name)} {form}" for name, form in resource.get("fields", {}).items()],
            "priorities": [f"{rank} {value:.4g}" for rank, value in resource.get("priorities", {}).items()],
        }
        yield from (f"  {title}: {', '.join(parts)}" for title, parts in sections.items() if parts)
        yield from (f"    {printable(path)}: {text}" for path, text in resource["items"].items())
    if not findings["resources"]:
        yield "no tables, queues, stores or weights"
    if checked := findings["check"]:
        yield from map(printable, checked["torn"] + checked["damage"] or ["every checksum holds"])


def _abridged(data: Any) -> str:
    if not isinstance(data, np.ndarray):
        return quote(data)
    values = ", ".join(f"{value:.4g}" if isinstance(value, float) else str(value) for value in data.flat[:6].tolist())
    return f"{data.dtype} {data.shape} [{values}{', ...' if data.size > 6 else ''}]"
