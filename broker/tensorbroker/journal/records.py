"""The bytes of a log file: a file header, then records, each a head, a msgpack map, its values and a checksum."""

import mmap
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import xxhash

from tensorbroker._errors import Error, Invalid
from tensorbroker.wire import SMALL, Frame, Header, Value, aligned, header as headers
from tensorbroker.wire.value import cut, padding

FIRST_FORMAT, FORMAT = (
    1,
    3,
)  # Later formats only add settings and records, so their files are framed as the first's are.
STEPS_FORMAT, DELTAS_FORMAT = 2, 3  # These brought the later features of tables, and deltas of weights.
FILE_HEADER = b"tensorbroker" + struct.pack("<I", FIRST_FORMAT)

_MAGIC = b"TBJR"
_SIZES = struct.Struct("<4sIQ")  # These are the magic, the bytes of the map, and the bytes of the values.
_HEAD = _SIZES.size + 4
_CHECKSUM = 8


class Draft(NamedTuple):
    """A record to write. Its checksum is left to the writer's thread."""

    meta: bytes
    pieces: list[Frame]
    size: int

    @classmethod
    def of(cls, header: Header, values: Sequence[Value] = ()) -> "Draft":
        return cls.around(headers.dumps({**header, "values": [(value.layout, value.size) for value in values]}), values)

    @classmethod
    def around(cls, meta: bytes, values: Sequence[Value]) -> "Draft":
        pieces: list[Frame] = []
        length = 0
        for piece in (piece for value in values for frame in value.frames for piece in cut(frame)):
            pieces += padding(length), piece
            length = aligned(length) + len(piece)
        return cls(meta, pieces, _HEAD + len(meta) + length + _CHECKSUM)

    def values(self) -> tuple[Value, Value]:
        """The map, and all the values as one, which is how a record travels. `around` puts them together again."""
        length = self.size - _HEAD - len(self.meta) - _CHECKSUM
        return Value(b"", len(self.meta), [self.meta]), Value(b"", length, self.pieces[1::2])

    def encode(self, offset: int) -> Iterator[Frame]:
        sizes = _SIZES.pack(_MAGIC, len(self.meta), self.size - _HEAD - len(self.meta) - _CHECKSUM)
        yield sizes + _head_check(sizes, offset) + self.meta
        checksum = xxhash.xxh3_64(self.meta)
        for piece in self.pieces:
            checksum.update(piece)
            yield piece
        yield checksum.digest()


class Record(NamedTuple):
    offset: int
    size: int
    header: Header
    values: list[Value]


class Flaw(NamedTuple):
    offset: int
    reason: str
    at_tail: bool  # Nothing readable follows the flaw, so a crash may be its cause.


def scan(path: Path) -> Iterator[Record | Flaw]:
    """A file's records in order. After a flaw the scan goes on from the next whole record."""
    with path.open("rb") as file:
        size, offset = path.stat().st_size, len(FILE_HEADER)
        start = file.read(offset)
        if len(start) == offset and start[:-4] == FILE_HEADER[:-4]:
            (version,) = struct.unpack("<I", start[-4:])
            if version > FORMAT:
                raise too_new(path, version)
        if start != FILE_HEADER:
            offset = _resume(file, 0, size)
            unwritten = FILE_HEADER.startswith(start.rstrip(b"\0"))  # A crash leaves a header like this.
            yield Flaw(0, "its file header is not whole", unwritten and offset == size)
        while offset < size:
            try:
                record = _read(file, offset, size)
            except EOFError:
                yield Flaw(offset, "the record is cut short", True)
                return
            except Invalid as error:
                flawed, offset = offset, _resume(file, offset + 1, size)
                yield Flaw(flawed, str(error), offset == size)
            else:
                offset += record.size
                yield record


def too_new(path: Path, version: int) -> Error:
    return Error(f"{path} is of format {version}, and this release reads up to {FORMAT}; nothing was changed")


def _head_check(sizes: bytes, offset: int) -> bytes:
    """The checksum is seeded with the offset, so that a record inside a user's value is never taken for one of ours."""
    return xxhash.xxh32_digest(sizes, offset & 0xFFFFFFFF)


def _read_head(file: BinaryIO, offset: int) -> tuple[int, int]:
    file.seek(offset)
    head = file.read(_HEAD)
    if len(head) < _HEAD:
        raise EOFError
    magic, meta_size, length = _SIZES.unpack_from(head)
    if magic != _MAGIC or head[_SIZES.size :] != _head_check(head[: _SIZES.size], offset):
        raise Invalid("the record's head fails its checksum")
    return meta_size, length


def _read(file: BinaryIO, offset: int, file_size: int) -> Record:
    meta_size, length = _read_head(file, offset)
    size = _HEAD + meta_size + length + _CHECKSUM
    if offset + size > file_size:
        raise EOFError
    meta, payload = file.read(meta_size), np.empty(length, np.uint8)
    file.readinto(payload.data)  # type: ignore[attr-defined]
    checksum = xxhash.xxh3_64(meta)
    checksum.update(payload.data)
    if checksum.digest() != file.read(_CHECKSUM):
        raise Invalid("the record fails its checksum")
    header, values, at = headers.loads(meta, "the record"), [], 0
    if not isinstance(header, dict) or not isinstance(header.get("values"), list):
        raise Invalid("the record lists no values")
    for entry in header["values"]:
        match entry:
            case [bytes(layout), int(nbytes)] if nbytes == 0 or 0 < nbytes <= length - aligned(at):
                at = aligned(at) if nbytes else at
                data = payload[at : at + nbytes]
                whole = nbytes >= max(SMALL, length // 2)  # A view of a smaller value would pin its neighbours.
                values.append(Value(layout, nbytes, [data if whole else data.tobytes()] if nbytes else []))
                at += nbytes
            case _:
                raise Invalid("the record's values do not fit its bytes")
    return Record(offset, size, header, values)


def _resume(file: BinaryIO, offset: int, size: int) -> int:
    """Where the next record starts, or the file's size."""
    if offset >= size:
        return size
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as whole:
        while (offset := whole.find(_MAGIC, offset)) >= 0:
            try:
                _read_head(file, offset)
                return offset
            except (Invalid, EOFError):
                offset += 1
    return size
