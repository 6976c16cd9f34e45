"""Layouts, settings and inserts, well formed until the tape says otherwise."""

import functools

import msgpack
import numpy as np

import tensorbroker as tb
from tensorbroker._limits import Limits, aligned
from tensorbroker.images.codec import ImageCodec, compress_image
from tensorbroker.wire.dtypes import STORAGE
from tensorbroker.wire.form import form_of
from tensorbroker.wire.layout import parse
from tensorbroker.wire.leaves import KINDS
from tensorbroker.wire.schema import Schema
from tests.fuzz.tape import ODD, Packed, pack

LIMITS = Limits(sample_bytes=1 << 16, resources=14, clients=3, parked_requests=32)
MOST_BYTES = 1 << 14  # that a message really carries, whatever it declares

LAYOUTS = [
    [3, []],
    [["leaf", 0], [["numpy", "<f4", [2, 3]]]],
    [0.5, []],
    [["int", "0x" + "f" * 300], []],
    [{"a": ["list", None, "text", b"x"], 7: ["tuple", ["leaf", 0], ["leaf", 0]]}, [["torch", ">i2", [5]]]],
    [["list", *(["leaf", n] for n in range(3))], [["str", "|u1", [4]], ["scalar", "|b1", []], ["complex", "<c16", []]]],
    [["leaf", 0], [["bytes", "|u1", [9000]]]],
    [{"x": ["leaf", 0], "n": 0, "done": False, "tag": "t"}, [["torch", "<f4", [100]]]],
    [None, []],
]
SCHEMA = [{"n": ["leaf", 0], "obs": ["leaf", 1]}, [["numpy", "<i8", []], ["numpy", "|u1", [2, 4, 16]]]]
RAGGED = [SCHEMA[0], [["str", "|u1", [0], "ragged"], ["numpy", "<i2", [0, 2], "ragged"]]]
TUPLE_NAMES = Packed([["Pair", ["left", "right"], [["obs"]]]])
SETTINGS = {
    "replay": {
        "plain": {"capacity": 4},
        "ranked": {"capacity": 8, "alpha": 0.6, "min_size": 2, "samples_per_insert": 1.0, "slack": 4.0},
        "frames": {"capacity": 6, "max_bytes": 2000, "alpha": 1.0, "frames": {"obs": 2}},
        "raw": {"capacity": 4, "frames": {"obs": 2}, "compress": False, "like": Packed(SCHEMA)},
        "shard": {"capacity": 8, "alpha": 0.6, "samples_per_insert": 1.0, "slack": 8.0, "shard": [1, 2]},
        "steps": {"capacity": 8, "alpha": 0.6, "length": 2, "stride": 2, "pad": True, "seed": 1},
        "text": {"capacity": 6, "max_bytes": 3000, "length": 2, "ragged": ["obs"]},
    },
    "queue": {
        "blocking": {"capacity": 3, "max_bytes": 10_000, "max_deliveries": 2},
        "dropping": {"capacity": 2, "on_full": "drop_oldest", "weights": "policy", "max_lag": 1},
    },
    "store": {"default": {}},
    "weights": {"policy": {}},
}

_KINDS, _DTYPES = sorted(KINDS), sorted(STORAGE)
_SIDES = 1, 2, 3, 0, 16, 0, 1 << 20, 1 << 31, 1 << 40, 1 << 57
_SETTINGS = {kind: sorted({name for known in named.values() for name in known}) for kind, named in SETTINGS.items()}


def leaf(tape, kinds=_KINDS):
    return [tape.pick(kinds), tape.pick(_DTYPES), [tape.pick(_SIDES) for _ in range(tape.byte() % 4)]]


def layout(tape):
    tree = [["leaf", 0], [leaf(tape)]] if tape.rarely(4) else tape.pick(LAYOUTS)
    return tape.mutate(tree) if tape.rarely(4) else tree


def schema(tape):
    tree = (
        [SCHEMA[0], [leaf(tape, ("numpy", "torch")) for _ in range(2)]]
        if tape.rarely(2)
        else tape.pick((SCHEMA, SCHEMA, RAGGED))
    )
    return tape.mutate(tree) if tape.rarely(4) else tree


def settings(tape, kind):
    chosen = tape.pick(list(SETTINGS[kind].values()))
    for _ in range(tape.byte() % 3 if _SETTINGS[kind] else 0):
        chosen = {**chosen, tape.pick(_SETTINGS[kind]): tape.pick(ODD[:32])}
    return tape.mutate(chosen) if tape.rarely(4) else chosen


def manifest_and_data(layouts, inline=False):
    """The manifest of some values, with sizes that agree where they can, and their bytes."""
    return _carry([(Packed(tree), _size(tree)) for tree in layouts], inline)


def runs(chosen, inline=False):
    """A put's runs, manifest and bytes, given each run's layout, count, start and version. A count of 0 has no form."""
    listed, values = [], []
    for tree, count, start, version in chosen:
        listed.append([Packed(tree), count, start, version] if count else [None, 1, 0, version])
        values.append((b"", start + count * _stride(tree)) if count else (Packed(tree), _size(tree)))
    return listed, *_carry(values, inline)


def _size(tree):
    try:
        return parse(pack(tree), LIMITS).size
    except tb.Error:
        return 0


def _stride(tree):
    try:
        return form_of(pack(tree), LIMITS).stride
    except tb.Error:
        return 0


def _carry(values, inline):
    manifest, end = [], 0
    for layout, size in values:
        is_inline = inline and size <= 2000  # The broker takes only half as much.
        manifest.append([layout, size, bytes(size) if is_inline else None])
        end = aligned(end) + size if size and not is_inline else end
    return manifest, bytes(min(end, MOST_BYTES))


@functools.lru_cache(maxsize=1024)
def insert(schema_data, settings_data, count, prioritized, first_frame, withheld):
    """The bytes and the sections of an insert. It leaves out its first frames, as if the table held them already."""
    try:
        chosen = msgpack.unpackb(settings_data)
        form = ImageCodec(Schema(schema_data, LIMITS), chosen.get("frames") or {}, chosen.get("compress", True))
    except Exception:  # the targets meet these same bytes, and judge what is raised
        return b"", []
    if count * form.schema.item_bytes > MOST_BYTES:
        return b"", []
    parts, sections = [b"\1" * (count * column.nbytes) for column in form.columns], []
    for group in form.groups:
        if group.ragged:
            numbers = np.arange(count * len(group.fields)).reshape(count, -1) + first_frame
            for field, column in zip(group.fields, numbers.T, strict=True):
                parts[field] = column.tobytes()
            size = 4 * first_frame
            sections += numbers.tobytes(), np.full(numbers.size, size).tobytes(), bytes(32 * numbers.size * (size > 0))
            continue
        numbers = np.arange(first_frame + withheld, first_frame + count + 1)
        for field in group.fields:
            width = form.columns[field].shape[0]
            parts[field] = (np.arange(count)[:, None] + np.arange(width) % 2 + first_frame).tobytes()
        frame = compress_image(bytes(group.image_bytes)) if form.compress else bytes(group.image_bytes)
        blocks = (frame + bytes(-len(frame) % group.block)) * len(numbers)
        sections += numbers.tobytes(), np.full(len(numbers), len(frame)).tobytes(), blocks
    if chosen.get("length"):
        parts.append(np.stack([np.full(count, withheld), 2 * np.arange(count) + 3 * first_frame], axis=1).tobytes())
    priorities = [np.arange(count, dtype=float).tobytes()] if prioritized else []
    return joined([*parts, *priorities, *sections]), list(map(len, sections))


def joined(parts):
    data = b""
    for part in filter(None, parts):
        data = data.ljust(aligned(len(data)), b"\0") + part
    return data
