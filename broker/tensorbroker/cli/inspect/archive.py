"""Exports to `.npz`, an array for each column or leaf, named `namespace/kind/name/...`. Nothing is pickled."""

import contextlib
import shutil
import tempfile
import urllib.parse
import zipfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from tensorbroker._errors import Error
from tensorbroker.cli.inspect.sources import Field, Inspected, Resource
from tensorbroker.wire import Array


def write(path: Path, source: Inspected, resources: Sequence[Resource]) -> None:
    try:
        archive = zipfile.ZipFile(path, "x")
    except OSError as error:
        raise Error(f"cannot create {path}: {error.strerror}") from None
    try:
        with archive:
            for resource in resources:
                prefix = resource["namespace"], resource["kind"], resource["name"]
                # Weights have two entries: their data and their meta.
                pages = source.pages(resource, resource.get("size", 2))
                if resource["kind"] == "replay":
                    _write_columns(archive, prefix, pages, path.parent)
                else:
                    _write_leaves(archive, prefix, pages)
    except BaseException as error:
        path.unlink()
        if isinstance(error, OSError) and not isinstance(error, Error):
            raise Error(f"cannot write {path}: {error.strerror}") from None
        raise


def _write_leaves(archive: zipfile.ZipFile, prefix: tuple[str, ...], pages: Iterable[list[Field]]) -> None:
    for path, data in (field for page in pages for field in page if field.data is not None):
        with _member(archive, prefix + path) as member:
            np.save(member, _as_array(data), allow_pickle=False)


def _write_columns(
    archive: zipfile.ZipFile, prefix: tuple[str, ...], pages: Iterable[list[Field]], scratch: Path
) -> None:
    """Spools each column to a file first, since a table's expanded frames may be far larger than memory."""
    with contextlib.ExitStack() as files:
        spools: dict[tuple[str, ...], IO[bytes]] = {}
        page: list[Field] = []
        rows: Counter[tuple[str, ...]] = Counter()
        for page in pages:
            for path, column in page:
                rows[path] += len(column)
                if path not in spools:
                    spools[path] = files.enter_context(tempfile.TemporaryFile(dir=scratch))
                spools[path].write(column.tobytes())
        for path, column in page:
            with _member(archive, prefix + path) as member:
                header = {"descr": column.dtype.str, "fortran_order": False, "shape": (rows[path], *column.shape[1:])}
                np.lib.format.write_array_header_2_0(member, header)
                spools[path].seek(0)
                shutil.copyfileobj(spools[path], member)
            spools[path].close()


def _member(archive: zipfile.ZipFile, path: tuple[str, ...]) -> IO[bytes]:
    """Each part is percent-encoded, so that no name can climb out of the folder that the archive is unpacked in."""
    parts = (urllib.parse.quote(part, safe="") if part.strip(".") else "%2E" * len(part) or "%" for part in path)
    return archive.open("/".join(parts) + ".npy", "w", force_zip64=True)


def _as_array(data: Any) -> Array:
    if isinstance(data, bytes):
        return np.frombuffer(data, np.uint8)
    array = np.asarray(data)
    # Only an integer of more than 64 bits makes an array of objects.
    return np.asarray(hex(data)) if array.dtype == object else array
