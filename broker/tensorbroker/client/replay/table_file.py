"""The file of a saved table. docs/saving.md gives its format.

It is a preamble, then records, then a checksum of all that went before. The first record describes the table, and each
of the others is a page of items, as the broker sent it.
"""

import contextlib
import os
import secrets
import shutil
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from tensorbroker import _posix
from tensorbroker._errors import Invalid
from tensorbroker.wire import CHUNK, Header, Value, header as headers
from tensorbroker.wire.codec import copied

FORMAT = 1

_MAGIC = b"tensorbroker table"
_PREAMBLE = struct.Struct(f"<{len(_MAGIC)}sI")
_SIZES = struct.Struct("<IQ")  # These are the bytes of a record's map, and of its data.
_CHECKSUM = 16

Append = Callable[[Header, Value | None], None]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[Append]:
    """Yields a function that appends a record. The file appears at the end of the block, unless that raises."""
    path, checksum = path.resolve(), xxhash.xxh3_128()
    draft = path.with_name(f".{path.name[:64]}.{secrets.token_hex(4)}.tmp")

    def write(data: bytes | memoryview) -> None:
        checksum.update(data)
        file.write(data)

    def append(header: Header, value: Value | None) -> None:
        meta, data = headers.dumps(header), b"" if value is None else copied(value).frames[0].data
        write(_SIZES.pack(len(meta), len(data)) + meta)
        write(data)

    try:
        with draft.open("xb") as file:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            write(_PREAMBLE.pack(_MAGIC, FORMAT))
            yield append
            file.write(checksum.digest())
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except BaseException as error:
        draft.unlink(missing_ok=True)
        if isinstance(error, OSError) and error.filename == str(draft):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    _posix.sync_folder(path.parent)


class Reader:
    """An open file. Its checksum must be verified before its records are trusted."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file
        self.size = os.fstat(file.fileno()).st_size - _CHECKSUM
        preamble = file.read(_PREAMBLE.size)
        if not preamble or not _MAGIC.startswith(preamble[: len(_MAGIC)]):
            raise Invalid(f"{path} is not a saved table, or is damaged at its start")
        if self.size < _PREAMBLE.size:
            raise self._damaged()
        if (version := _PREAMBLE.unpack(preamble)[1]) > FORMAT:
            raise Invalid(f"{path} is of format {version}, and this release reads up to {FORMAT}; upgrade tensorbroker")

    @property
    def position(self) -> int:
        return self._file.tell()

    def verify(self, progress: Callable[[int], None]) -> None:
        checksum = xxhash.xxh3_128()
        self._file.seek(0)
        while data := self._file.read(min(CHUNK, self.size - self.position)):
            checksum.update(data)
            progress(self.position)
        if self._file.read() != checksum.digest():
            raise self._damaged()

    def records(self) -> Iterator[tuple[Header, Value]]:
        """There is at least one."""
        self._file.seek(_PREAMBLE.size)
        while self.position < self.size or self.position == _PREAMBLE.size:
            meta_size, size = _SIZES.unpack(self._file.read(_SIZES.size))
            if self.position + meta_size + size > self.size:
                raise Invalid(f"{self._path} is damaged: it ends where a record should go on")
            header = headers.loads(self._file.read(meta_size), f"a record of {self._path}")
            if type(header) is not dict:
                raise Invalid(f"{self._path} is damaged: a record is not a map")
            yield header, Value(b"", size, [np.frombuffer(self._file.read(size), np.uint8)])

    def _damaged(self) -> Invalid:
        return Invalid(f"{self._path} is damaged or cut short: it fails its checksum")
