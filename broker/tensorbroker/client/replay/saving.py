"""`save` and `load`. Each holds one page of items at a time, and shows its progress on a terminal."""

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.options import deadline_of
from tensorbroker.client.replay import table_file
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.description import Description, Pace
from tensorbroker.client.replay.scan import Page, Scan
from tensorbroker.protocol import Settings, settings
from tensorbroker.wire import CHUNK, Array, Header, header as headers, schema_of

_PAGE_BYTES = 4 * CHUNK  # A frame that two pages use is in the file twice, so pages are large.
_PAGE_FIELDS = "count", "sections"


def save(scan: Scan, path: Path) -> None:
    saved = {name: value for name, value in scan.table["settings"].items() if name != "shard"}
    with table_file.writing(path) as append, _progress(f"Saving {quote(path.name)}", scan.total) as show:
        append({"settings": saved, "schema": scan.table["schema"]}, None)
        done, schema = 0, scan.table["schema"]
        for header, value in scan.pages(_PAGE_BYTES):
            own = {} if header["schema"] == schema else {"schema": header["schema"]}
            append({**{name: header[name] for name in _PAGE_FIELDS}, **own}, value)
            show(done := done + header["count"])


def load(backend: Backend[Description], address: Header, path: Path, timeout: float | None) -> None:
    with path.open("rb") as file:
        reader = table_file.Reader(path, file)
        with _progress(f"Checking {quote(path.name)}", reader.size) as show:
            reader.verify(show)
        records = reader.records()
        saved, _ = next(records)
        table = _open(backend, address, path, saved, deadline_of(timeout))
        # The file's episodes must not go on any that this table has, as those of an earlier load of it.
        salt = secrets.randbits(54) * len(backend.states)
        with _progress(f"Loading {quote(path.name)}", reader.size) as show:
            for header, value in records:
                page = Page.read(saved | header, value, backend.connection.status.limits)
                for columns, prioritized in _inserts(page, table, salt):
                    backend.raise_failure()
                    backend.insert(table, columns, prioritized, Pace.APART, deadline_of(timeout))
                show(reader.position)
            backend.flush(deadline_of(timeout), only_apart=True)


def _open(
    backend: Backend[Description], address: Header, path: Path, saved: Header, deadline: float | None
) -> Description:
    """The table, created if there is none. Raises unless the file's items fit it."""
    backend.catch_up(deadline)
    backend.raise_failure()
    # A scan is the one request that is answered at once if there is no table.
    shards = range(len(backend.states))
    if not any("origin" in backend.ask(shard, "scan", deadline, start=0, count=0, size=0).result for shard in shards):
        passed = headers.loads(address["settings"], "the settings") if address["settings"] else {}
        backend.ask(0, "open", deadline, settings=headers.dumps(_merged(saved["settings"], passed)))
    backend.open(deadline)
    table = backend.describe(deadline)
    if saved["schema"] is None:
        return table
    try:
        if table.length and "length" not in saved["settings"]:
            raise Invalid("it was saved from a table with no length, so it does not say which steps follow each other")
        if table.schema is not None:
            table.schema.require(schema_of(saved["schema"], backend.connection.status.limits))
    except Invalid as error:
        raise Invalid(f"{path} does not fit replay {quote(backend.states[0].name)}: {error}") from None
    backend.open(deadline, schema=saved["schema"])
    return backend.describe(deadline)


def _merged(saved: Settings, passed: Settings) -> Settings:
    if "samples_per_insert" in passed:  # The file's slack was chosen for its own ratio.
        saved = {**saved, "slack": None}
    return settings.checked("replay", saved) | passed


def _inserts(page: Page, table: Description, salt: int) -> Iterator[tuple[list[Array], bool]]:
    """A page's items as the table takes them, in runs that are small even once their frames are expanded."""
    extras, priorities = [], page.priorities if table.settings["alpha"] else None
    if table.length and page.marks is not None:
        extras.append(page.marks + np.array([salt, 0]))
    if priorities is not None and not table.length and (lacks := np.isnan(priorities)).any():
        priorities = np.where(lacks, priorities[~lacks].max(initial=0) or 1.0, priorities)
    extras += [] if priorities is None else [priorities]
    step = max(CHUNK // max(page.codec.schema.item_bytes, 1), 1)
    for rows in (slice(start, start + step) for start in range(0, len(page.ids), step)):
        yield [*page.expanded(rows), *(extra[rows] for extra in extras)], priorities is not None


@contextlib.contextmanager
def _progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that shows how much is done."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda _: None
        return
    from rich import console, markup, progress  # They take long to import, and most programs never need them.

    terminal = console.Console(stderr=True)
    with progress.Progress(console=terminal, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task(markup.escape(title), total=total)
        yield lambda done: bar.update(task, completed=done)
