"""How the `frames` fields of a table travel: each distinct image once, and a number in each of its places.

Fields whose images have the same size form a group, and share their images. An image is LZ4 block data, or its raw
bytes if that is no shorter, padded to whole blocks. A message is its columns, then three sections for each group: the
images' numbers, their lengths and their blocks.

A table's ragged fields travel in the same way, as a last group. Its "images" are their values, item by item, which are
neither shared nor compressed.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import cramjam
import lz4.block
import numpy as np

from tensorbroker._errors import Invalid, quote
from tensorbroker.wire import INT64, Array, Column, Leaf, Schema, Value, ragged
from tensorbroker.wire.layout import place
from tensorbroker.wire.schema import split

MAX_IMAGE = 64 << 20
_BLOCK = 32
_BYTE = np.dtype(np.uint8)
_expand_into = cramjam.lz4.decompress_block_into  # The lz4 package would copy each image twice more.
# These make an LZ4 frame of independent blocks, of up to 64 KiB each, with no checksums.
_LZ4_START, _LZ4_END, _LZ4_BLOCK, _LZ4_RAW = bytes.fromhex("04224d18604082"), bytes(4), 64 << 10, 1 << 31

Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]


class ImageGroup(NamedTuple):
    image_bytes: int
    block: int
    fields: tuple[int, ...]  # These are indices among the schema's columns.
    ragged: tuple[Leaf, ...] = ()  # In the ragged group these describe the fields, and `image_bytes` is only a bound.


class Images(NamedTuple):
    """Some images of one group. `blocks` is uint8, with a row for each block."""

    numbers: Array
    lengths: Array
    blocks: Array

    def starts(self) -> Array:
        """Each image's first block, and lastly the end."""
        starts = np.zeros(len(self.lengths) + 1, np.int64)
        np.cumsum(-(-self.lengths // self.blocks.shape[1]), out=starts[1:])
        return starts


class ImageCodec:
    """How one table's items travel. It never changes. With no groups, it has the schema's columns."""

    def __init__(self, schema: Schema, images: Mapping[str, int], compress: bool) -> None:
        self.schema, self.compress = schema, compress
        self.columns = list(schema.columns)  # A field of images becomes a row of their numbers, below.
        indices = {name: index for index, name in enumerate(schema.names)}
        by_size: dict[int, list[int]] = {}
        for name, dimensions in images.items():
            if name not in indices:
                raise Invalid(f"frames names {quote(name)}, which is not among the fields {quote(schema.names)}")
            if indices[name] in schema.ragged:
                raise Invalid(f"frames names {quote(name)}, but frames have one size, and that field is ragged")
            dtype, shape, nbytes = schema.columns[indices[name]]
            if dimensions > len(shape):
                raise Invalid(f"frames gives {quote(name)} {dimensions} dimensions, but its items have shape {shape}")
            size = math.prod(shape[-dimensions:]) * dtype.itemsize
            if size > MAX_IMAGE:
                raise Invalid(f"a frame of {quote(name)} takes {size:,} bytes, and the most is {MAX_IMAGE:,}")
            if nbytes:
                self.columns[indices[name]] = Column(INT64.dtype, (nbytes // size,), 8 * (nbytes // size))
                by_size.setdefault(size, []).append(indices[name])
        self.groups = [
            ImageGroup(size, _BLOCK if compress else size, tuple(sorted(fields)))
            for size, fields in sorted(by_size.items())
        ]
        if schema.ragged:
            self.groups.append(ImageGroup(ragged.LONGEST, _BLOCK, tuple(schema.ragged), tuple(schema.ragged.values())))
            for field in schema.ragged:
                self.columns[field] = Column(INT64.dtype, (1,), 8)
        self.packed = {field for group in self.groups for field in group.fields}  # Their columns hold only numbers.
        self.fixed = set(range(len(self.columns))) - self.packed

    def split(
        self, value: Value, columns: Sequence[Column], count: int, sizes: Any
    ) -> tuple[list[Array], list[Images]]:
        """A message as its columns and each group's images. `sizes` lists the bytes of the groups' sections."""
        sizes = sizes or []
        if not (sizes or self.groups):
            return split(value, columns, count), []
        if len(sizes) != 3 * len(self.groups) or not all(type(size) is int and size >= 0 for size in sizes):
            raise Invalid(f"the field 'sections' must list {3 * len(self.groups)} sizes, not {quote(sizes)}")
        parts = [(dtype, (count, *shape), count * nbytes) for dtype, shape, nbytes in columns]
        for group, index in zip(self.groups, range(0, len(sizes), 3), strict=True):
            numbers, lengths, blocks = sizes[index : index + 3]
            if numbers != lengths or numbers % 8 or blocks % group.block:
                raise Invalid(f"the sections {quote(sizes)} do not hold whole frames")
            parts += [(INT64.dtype, (numbers // 8,), numbers)] * 2
            parts.append((_BYTE, (blocks // group.block, group.block), blocks))
        offsets, size = place([part[2] for part in parts])
        if value.size != size:
            raise Invalid(f"{count:,} items take {size:,} bytes, but the message holds {value.size:,}")
        arrays = [value.array(offset, *part) for offset, part in zip(offsets, parts, strict=True)]
        return arrays[: len(columns)], [Images(*arrays[at : at + 3]) for at in range(len(columns), len(arrays), 3)]

    def expanded(self, columns: Sequence[Array], groups: Sequence[Images], allocate: Allocate) -> list[Array]:
        """The schema's columns, from columns that give each image as a position among its group's images."""
        whole = list(columns)
        for images, group in zip(groups, self.groups, strict=True):
            for field in group.fields:
                (dtype, shape, _), places = self.schema.columns[field], columns[field]
                if group.ragged:
                    whole[field] = np.empty(places.shape[:-1], object)
                    whole[field].reshape(-1)[:] = _values(images, places.reshape(-1))
                else:
                    whole[field] = allocate((*places.shape[:-1], *shape), dtype)
                    _expand(images, group, places.reshape(-1), whole[field])
        return whole


def codec_for(schema: Schema, images: Mapping[str, int] | None, compress: bool) -> ImageCodec:
    return _codec_for(schema, tuple((images or {}).items()), compress)


@functools.lru_cache(maxsize=64)
def _codec_for(schema: Schema, images: tuple[tuple[str, int], ...], compress: bool) -> ImageCodec:
    return ImageCodec(schema, dict(images), compress)


def section_sizes(groups: Sequence[Images]) -> list[int]:
    return [section.nbytes for images in groups for section in images]


def compress_image(image: memoryview) -> bytes:
    packed: bytes = lz4.block.compress(image, "default", False)  # False leaves out the size prefix.
    return packed if len(packed) < len(image) else bytes(image)


def decompress_image(packed: bytes, size: int) -> bytearray:
    image = bytearray(size)
    _expand_into(packed, image, size)
    return image


def check_lengths(images: Images, group: ImageGroup, compress: bool) -> Array:
    """Raises unless the images' lengths account for their blocks. Returns where each image starts."""
    size, lengths = group.image_bytes, images.lengths
    if len(lengths) and (lengths.max() > size or lengths.min() < (0 if group.ragged else 1 if compress else size)):
        raise Invalid(f"a frame of {size:,} bytes cannot have the lengths {quote(lengths.tolist())}")
    starts = images.starts()
    if starts[-1] != len(images.blocks):
        raise Invalid(f"the frames' lengths come to {starts[-1]:,} blocks, but the message has {len(images.blocks):,}")
    return starts


def check(images: Images, group: ImageGroup, compress: bool, columns: Sequence[Array]) -> None:
    """Raises unless every image expands to exactly the group's size, so that no learner meets a corrupt image."""
    size, lengths, starts = group.image_bytes, images.lengths, check_lengths(images, group, compress)
    if group.ragged:
        _check_ragged(images, group, columns)
        return
    data, scratch = images.blocks.reshape(-1).data, bytearray(size if compress else 0)
    for start, length in zip((starts * group.block).tolist(), lengths.tolist(), strict=False):
        try:
            whole = length == size or _expand_into(data[start : start + length], scratch, size) == size
        except cramjam.DecompressionError:
            whole = False
        if not whole:
            raise Invalid(f"a compressed frame is corrupt, or does not expand to its {size:,} bytes")


def _check_ragged(images: Images, group: ImageGroup, columns: Sequence[Array]) -> None:
    numbers, width = np.concatenate([columns[field] for field in group.fields], axis=1).reshape(-1), len(group.fields)
    if not np.array_equal(numbers, images.numbers) or (numbers[1:] <= numbers[:-1]).any():
        raise Invalid("the values of ragged fields must come item by item, with rising numbers")
    for index, field in enumerate(group.ragged):
        if (images.lengths[index::width] % ragged.unit_of(field)).any():
            raise Invalid(f"a value of a ragged field of {field} does not hold whole rows")
        if field.kind == "str" and images.blocks.max(initial=0) > 127:
            try:
                for value in _values(images, np.arange(index, len(numbers), width)):
                    value.decode(errors="surrogatepass")
            except UnicodeDecodeError as error:
                raise Invalid(f"a string is not UTF-8: {error.reason}") from None


def _values(images: Images, places: Array) -> list[bytes]:
    data, starts = images.blocks.reshape(-1).data, images.starts()[places] * images.blocks.shape[1]
    bounds = zip(starts.tolist(), (starts + images.lengths[places]).tolist(), strict=True)
    return [bytes(data[start:end]) for start, end in bounds]


def _expand(images: Images, group: ImageGroup, places: Array, out: Array) -> None:
    """Fills `out` with the images at these positions of `images`, one after another."""
    size, flat = group.image_bytes, out.reshape(-1).view(np.uint8)
    starts, lengths = images.starts()[places], images.lengths[places]
    if size <= _LZ4_BLOCK and 2 * lengths.sum() < len(flat):
        # As one LZ4 frame, they take one call. A call for each would have to win back the GIL from the learner.
        cramjam.lz4.decompress_into(_as_lz4_frame(images.blocks, starts, lengths, size), cast(Any, flat))
        return
    data, starts = images.blocks.reshape(-1).data, starts * group.block
    rows: Any = flat.reshape(-1, size)
    for start, end, row in zip(starts.tolist(), (starts + lengths).tolist(), rows, strict=True):
        if end - start == size:
            row[...] = data[start:end]
        else:
            # On free-threaded Python, cramjam refuses a memoryview as its output.
            _expand_into(data[start:end], row, size)


def _as_lz4_frame(blocks: Array, starts: Array, lengths: Array, size: int) -> Any:
    """The images that begin at these blocks, each after its length, and with no padding.

    Whole blocks are written in order, so that each image overwrites the padding of the one before. That relies on
    NumPy assigning through an array of indices in their order, as does the rule that the last of duplicate ids wins.
    """
    width, counts = blocks.shape[1], -(-lengths // blocks.shape[1])
    ends, before = (lengths + 4).cumsum() + len(_LZ4_START), counts.cumsum() - counts
    frame, steps = np.empty(ends[-1] + width + 4, np.uint8), np.arange(counts.sum())

    def at_each_byte(dtype: str) -> Array:
        return np.ndarray(len(frame) - np.dtype(dtype).itemsize, dtype, frame, strides=(1,))

    taken = blocks.view(f"V{width}").take(np.repeat(starts - before, counts) + steps)
    at_each_byte(f"V{width}")[np.repeat(ends - lengths - before * width, counts) + steps * width] = taken
    at_each_byte("<u4")[ends - lengths - 4] = lengths | (lengths == size) * _LZ4_RAW
    frame.data[: len(_LZ4_START)], frame.data[ends[-1] : ends[-1] + 4] = _LZ4_START, _LZ4_END
    return frame[: ends[-1] + 4]
