"""A value is a layout and its bytes. The bytes lie in frames, end to end, each frame starting at an aligned offset.

The broker stores and forwards values without joining their frames. A value in shared memory is one frame.
"""

import bisect
import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import zmq

from tensorbroker._limits import ALIGN, CHUNK, SMALL, aligned
from tensorbroker.wire import deferred, gather
from tensorbroker.wire.dtypes import Array
from tensorbroker.wire.layout import place

Frame = Any  # A flat buffer of bytes with a length: bytes, a bytearray, a uint8 array or a zmq.Frame.

ArraySpec = tuple[int, np.dtype[Any], tuple[int, ...], int]  # An array's offset, dtype, shape and bytes.

_DTYPE, _ITEMSIZE = operator.itemgetter(1), operator.attrgetter("itemsize")
_SHARED_COPY = 4 * gather.LARGE  # A plain copy is quicker than a gather, so a second thread pays only later.
_PADDING = [bytes(-size % ALIGN) for size in range(ALIGN)]


@dataclass(slots=True, weakref_slot=True, eq=False)
class Value:
    layout: bytes  # The layout is empty where the request itself says what the bytes are.
    size: int
    frames: Sequence[Frame]
    segment: str | None = None  # This names the shared segment that the one frame maps.
    _starts: list[int] | None = field(default=None, repr=False)

    def array(self, offset: int, dtype: np.dtype[Any], shape: tuple[int, ...], nbytes: int) -> Array:
        """The array at `offset`: a view if it lies whole and aligned in one frame, else a copy."""
        if nbytes:
            frame, start = (self.frames[0], offset) if len(self.frames) == 1 else self._locate(offset)[1:]
            if start + nbytes <= len(frame):
                view: Array = np.ndarray(shape, dtype, frame, start)
                # Torch wants complex128 aligned to 16 bytes, where NumPy is content with 8.
                if view.flags.aligned and (dtype.itemsize < 16 or view.ctypes.data % 16 == 0):
                    return view
        copy = np.empty(shape, dtype)
        self.copy_to(offset, flat_bytes(copy))
        return copy

    def arrays(self, parts: Sequence[ArraySpec]) -> list[Array]:
        """`array` for each part. The usual value is one frame, whose alignment is then checked only once."""
        frame = self.frames[0] if len(self.frames) == 1 else b""
        whole = len(frame) == self.size >= 8 and np.ndarray(1, np.float64, frame).flags.aligned
        if whole and max(map(_ITEMSIZE, map(_DTYPE, parts))) <= 8:
            return [np.ndarray(shape, dtype, frame, offset) for offset, dtype, shape, _ in parts]
        return [self.array(*part) for part in parts]

    def view(self, offset: int, size: int) -> memoryview:
        """Some bytes, which are copied only if they lie in several frames."""
        if len(self.frames) == 1:
            return memoryview(self.frames[0])[offset : offset + size]
        return self.array(offset, np.dtype(np.uint8), (size,), size).data

    def copy_to(self, offset: int, out: Array) -> None:
        """Fills the uint8 array `out` from `offset` on."""
        if not len(out):
            return
        index, _, start = self._locate(offset)
        while len(out):
            frame = self.frames[index]
            part = np.frombuffer(frame, np.uint8)[start : start + len(out)]
            out[: len(part)] = part
            covered = aligned(len(frame)) - start
            out[len(part) : covered] = 0
            out, index, start = out[covered:], index + 1, 0

    def copy_from(self, offset: int, data: Array) -> None:
        """The mirror of `copy_to`."""
        while len(data):
            _, frame, start = self._locate(offset)
            part = np.frombuffer(frame, np.uint8)[start : start + len(data)]
            part[:] = data[: len(part)]
            covered = aligned(len(frame)) - start
            offset, data = offset + covered, data[covered:]

    def pinned(self) -> "Value":
        """The same frames, in a value that another thread may read while this one is relocated."""
        return Value(self.layout, self.size, self.frames, self.segment)

    def pieces(self, start: int, stop: int) -> Iterator[Frame]:
        """The bytes from an aligned `start` to `stop`, as frames that share this value's memory."""
        while start < stop:
            _, frame, at = self._locate(start)
            length = min(aligned(len(frame)) - at, stop - start)
            piece = np.frombuffer(frame, np.uint8)[at : at + length]
            start += length
            if start == stop and len(piece) < length:  # The piece ends in the gap after a frame.
                yield np.pad(piece, (0, length - len(piece)))
            else:
                yield frame if len(piece) == len(frame) else piece

    def relocate(self, copy: "Value") -> None:
        self.frames, self.segment, self._starts = copy.frames, copy.segment, None

    def _locate(self, offset: int) -> tuple[int, Frame, int]:
        if self._starts is None:
            self._starts = place(map(len, self.frames))[0]
        index = bisect.bisect_right(self._starts, offset) - 1
        return index, self.frames[index], offset - self._starts[index]


def flat_bytes(array: Array) -> Array:
    """An array's bytes in C order: a view if it is contiguous, else a copy."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def padding(size: int) -> bytes:
    return _PADDING[size % ALIGN]


def snapshot(arrays: Sequence[Array]) -> list[Frame]:
    """Copies arrays into frames. A large array is copied once, into memory that ZeroMQ owns, so that neither
    sending it nor sending it again needs another copy or the GIL.

    A value of several chunks goes into one array instead: huge pages fill several times faster, and few frames cost
    each of its receivers few system calls. So does a value with deferred leaves, which need memory to write into.
    """
    size = span(arrays)
    if size > CHUNK or (size >= SMALL and not all(isinstance(array, np.ndarray) for array in arrays)):
        whole = np.zeros(size, np.uint8)
        fill(whole, arrays)
        return [whole]
    pieces = (piece for array in arrays for piece in cut(flat_bytes(array)))
    return [zmq.Frame(frame, copy=True) if type(frame) is np.ndarray else frame for frame in packed(pieces)]


def span(arrays: Iterable[Array]) -> int:
    """The size of the value that some arrays make."""
    return place([array.nbytes for array in arrays])[1]


def fill(out: Array, arrays: Sequence[Array]) -> None:
    """Copies arrays into the uint8 array `out`, at the offsets that `snapshot` would give them."""
    offsets, size = place(array.nbytes for array in arrays)
    pieces: list[gather.Piece] = []
    for offset, array in zip(offsets, arrays, strict=True):
        target = np.ndarray(array.shape, array.dtype, out, offset)
        if size < _SHARED_COPY or array.nbytes < SMALL or not isinstance(array, np.ndarray):
            deferred.copy(array, target)
            continue
        source, target = (array.reshape(-1), target.reshape(-1)) if array.flags.c_contiguous else (array, target)
        runs = gather.parts(len(source), -(-array.nbytes * gather.PIECES // size))
        pieces += [functools.partial(np.copyto, target[run], source[run]) for run in runs]
    if pieces:
        gather.share(pieces)


def cut(frame: Frame) -> list[Frame]:
    """A frame as views of at most one chunk each."""
    if len(frame) <= CHUNK:
        return [frame] if len(frame) else []
    whole = np.frombuffer(frame, np.uint8)
    return [whole[start : start + CHUNK] for start in range(0, len(whole), CHUNK)]


def packed(frames: Iterable[Frame]) -> Iterator[Frame]:
    """The same bytes at the same offsets, with each run of small frames joined into one."""
    run: list[Frame] = []
    size = 0
    for frame in frames:
        length = len(frame)
        if run and (length >= SMALL or size + length > CHUNK):
            yield b"".join(run[:-1])
            run, size = [], 0
        if length >= SMALL:
            yield frame
        else:
            run += frame, padding(length)
            size += aligned(length)
    if run:
        yield b"".join(run[:-1])
