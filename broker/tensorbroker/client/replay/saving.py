"""`save` and `load`. Each holds one page of items at a time, and shows its progress on a terminal."""

import contextlib
import secrets
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.client.options import deadline_of
from tensorbroker.client.replay import saved_records, table_file
from tensorbroker.client.replay.backend import Backend
from tensorbroker.client.replay.description import Description, Pace
from tensorbroker.client.replay.scan import Page, Scan
from tensorbroker.images.codec import codec_for
from tensorbroker.protocol import Settings, settings
from tensorbroker.wire import CHUNK, Array, Header, header as headers, schema_of

_PAGE_BYTES = 4 * CHUNK  # A frame that two pages use is in the file twice, so pages are large.
_PAGE_FIELDS = "count", "sections"
_STRUCTURE = "schema", "tuple_names"


def save(scan: Scan, path: Path) -> None:
    saved = {name: value for name, value in scan.table["settings"].items() if name != "shard"}
    with table_file.writing(path) as append, _progress(f"Saving {quote(path.name)}", scan.total) as show:
        append({"settings": saved, **{key: scan.table[key] for key in _STRUCTURE if key in scan.table}}, None)
        done, schema = 0, scan.table["schema"]
        for header, value in scan.pages(_PAGE_BYTES):
            own = {} if header["schema"] == schema else {"schema": header["schema"]}
            append({**{name: header[name] for name in _PAGE_FIELDS}, **own}, value)
            show(done := done + header["count"])


def load(
    backend: Backend[Description], passed: Settings, is_first_use: bool, path: Path, timeout: float | None
) -> None:
    """`passed` are the handle's settings. At its first use, a table that only it has made counts as none."""
    with path.open("rb") as file:
        reader = table_file.Reader(path, file)
        with _progress(f"Checking {quote(path.name)}", reader.size) as show:
            reader.verify(show)
        records = reader.records()
        first, _ = next(records)
        backend.catch_up(deadline := deadline_of(timeout))
        backend.raise_failure()
        saved = saved_records.description(path, first, backend.connection.status.limits)
        _require_fit(backend, path, saved, passed)
        _create(backend, passed, saved["settings"], is_first_use, deadline)
        table = _open(backend, path, saved, deadline)
        # The file's episodes must not go on any that this table has, as those of an earlier load of it.
        salt = secrets.randbits(62)
        with _progress(f"Loading {quote(path.name)}", reader.size) as show:
            for header, value in records:
                page = saved_records.page(path, saved, header, value, backend.connection.status.limits)
                for columns, prioritized in _inserts(page, table, salt):
                    backend.raise_failure()
                    backend.insert(table, columns, prioritized, Pace.APART, deadline_of(timeout))
                show(reader.position)
            backend.flush(deadline_of(timeout), only_apart=True)


def _create(
    backend: Backend[Description], passed: Settings, saved: Settings, is_first_use: bool, deadline: float | None
) -> None:
    """Creates the table, with the file's settings where the handle has none, unless it exists."""
    shards, tables = range(len(backend.states)), backend.bounds(deadline)
    if exists := any("origin" in table for table in tables):
        # A handle with a capacity begins to create its table before `load` is called.
        own = settings.completed("replay", passed) if is_first_use and settings.creates("replay", passed) else None
        if own is None or any(table.get("end") for table in tables) or _differ(own, tables[0]["settings"]):
            return
    merged = _merged(saved, passed)
    if _differ(settings.completed("replay", merged), tables[0].get("settings", {})):
        if exists and any(backend.ask(shard, "discard", deadline).result.get("spared") for shard in shards):
            return
        backend.ask(0, "open", deadline, settings=headers.dumps(merged))


def _differ(one: Settings, other: Settings) -> bool:
    return {**one, "like": None, "shard": None} != {**other, "like": None, "shard": None}


def _open(backend: Backend[Description], path: Path, saved: Header, deadline: float | None) -> Description:
    """The table, with its fields fixed. Raises unless the file's items fit it."""
    backend.open(deadline)
    table = backend.describe(deadline)
    if saved["schema"] is None:
        return table
    _require_fit(backend, path, saved, table.settings)
    backend.open(deadline, **{key: saved[key] for key in _STRUCTURE if key in saved})
    return backend.describe(deadline)


def _require_fit(backend: Backend[Description], path: Path, saved: Header, own: Settings) -> None:
    """Raises unless the file's items fit a table with these settings, which may be only some."""
    if saved["schema"] is None:
        return
    schema = schema_of(saved["schema"], limits := backend.connection.status.limits)
    try:
        if own.get("length") and "length" not in saved["settings"]:
            raise Invalid("it was saved from a table with no length, so it does not say which steps follow each other")
        if own.get("like"):
            schema_of(own["like"], limits).require(schema)
        codec_for(schema, own.get("frames"), True)
    except Invalid as error:
        raise Invalid(f"{path} does not fit replay {quote(backend.states[0].name)}: {error}") from None


def _merged(saved: Settings, passed: Settings) -> Settings:
    if "samples_per_insert" in passed:  # The file's slack was chosen for its own ratio.
        saved = {**saved, "slack": None}
    if "capacity" in passed:
        saved = {**saved, "min_size": min(saved["min_size"], passed["capacity"])}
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
