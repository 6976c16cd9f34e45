"""The wire decoder. It may raise `tb.Error` and nothing else, and what it accepts must survive a round trip."""

from collections import Counter

import numpy as np

import tensorbroker as tb
from tensorbroker.images import codec as image_codec
from tensorbroker.protocol import bundle, settings
from tensorbroker.wire import codec, header
from tensorbroker.wire.form import form_of
from tensorbroker.wire.layout import parse
from tensorbroker.wire.multipart import Reassembler
from tensorbroker.wire.schema import Schema
from tensorbroker.wire.value import Value
from tests.fuzz import shapes
from tests.fuzz.deltas import deltas
from tests.fuzz.shapes import LIMITS
from tests.fuzz.tape import Tape, pack


class Target:
    def __init__(self, folder):
        self.outcomes, self.inputs = Counter(), []

    def feed(self, data):
        self.inputs, tape = [data], Tape(data)
        decoder = tape.pick(DECODERS)
        try:
            decoder(tape)
        except tb.Error:
            self.outcomes[f"{decoder.__name__} refused"] += 1
        else:
            self.outcomes[f"{decoder.__name__} accepted"] += 1

    def close(self):
        pass


def headers(tape):
    frame = header.pack({"op": "store.get", "id": 1, "keys": ["k"], "timeout": 0.5})
    header.pack(header.unpack(tape.damage(frame) if tape.rarely(2) else tape.pick((header.TAG, b"")) + tape.take()))


def layouts(tape):
    data = tape.take() if tape.rarely(2) else tape.damage(pack(shapes.layout(tape)))
    layout = parse(data, LIMITS)
    if layout.size <= shapes.MOST_BYTES:
        _decode(Value(data, layout.size, [bytes(layout.size)]))


def values(tape):
    layouts = [shapes.layout(tape) for _ in range(1 + tape.rarely(3))]
    manifest, data = shapes.manifest_and_data(layouts, inline=tape.rarely(3))
    manifest = tape.mutate(manifest) if tape.rarely(4) else manifest
    data = tape.damage(data) if tape.rarely(2) else data
    manifest = header.loads(pack(manifest), "the manifest")
    reassembler = Reassembler(manifest if type(manifest) is list else [manifest], LIMITS, _no_segment)
    while data:
        size = tape.pick((len(data), 64, 1, 7, 65, 4096))
        reassembler.add([data[:size]])
        data = data[size + -size % 64 :]
    if not reassembler.complete:
        raise tb.Invalid("the frames are too few")
    for value in reassembler.finish(bytes):
        _decode(value)


def forms(tape):
    form = form_of(tape.damage(pack(shapes.layout(tape))) if tape.rarely(4) else pack(shapes.layout(tape)), LIMITS)
    row = tape.take(form.stride).ljust(form.stride, b"\0")
    _decode(value := form.value(row))
    item = form.item(bytearray(row), codec.as_numpy)
    assert codec.same(item, codec.decode(value, LIMITS, codec.as_numpy)), "a row and its value differ"
    form.stack([(row * 2, 2), (row, 1)], np.empty, codec.as_numpy)


def bundles(tape):
    messages = [[b"via", tape.take(4), [b"frame"] * (tape.byte() % 3)]] * tape.pick((1, 2, 0, bundle.MOST_MESSAGES))
    data = pack(tape.mutate(messages) if tape.rarely(2) else messages)
    found = bundle.unpack(bundle.TAG + (tape.damage(data) if tape.rarely(3) else data))
    assert all(type(part) is bytes for via, head, frames in found for part in (via, head, *frames))
    assert bundle.unpack(bundle.pack(found)) == found


def inserts(tape):
    data, passed, count = pack(shapes.schema(tape)), pack(shapes.settings(tape, "replay")), tape.pick((1, 2, 3))
    chosen = settings.completed("replay", settings.checked("replay", header.loads(passed, "the settings")))
    form = image_codec.ImageCodec(Schema(data, LIMITS), chosen["frames"] or {}, chosen["compress"])
    payload, sections = shapes.insert(data, passed, count, False, 0, 0)
    payload = tape.damage(payload) if tape.rarely(2) else payload
    if sections and tape.rarely(4):
        sections = [*sections[:-1], tape.mutate(sections[-1])]
    columns, groups = form.split(Value(b"", len(payload), [payload]), form.columns, count, sections)
    for frames, group in zip(groups, form.groups, strict=True):
        image_codec.check(frames, group, form.compress, columns)
        if not len(frames.lengths):
            raise tb.Invalid("the items refer to frames that are not there")
        for field in group.fields:  # a table turns the writer's numbers into positions
            columns[field] = columns[field] % len(frames.lengths)
    form.expanded(columns, groups, np.empty)


def options(tape):
    kind = tape.pick(("replay", "queue"))
    chosen = settings.completed(kind, settings.checked(kind, header.loads(pack(shapes.settings(tape, kind)), "it")))
    try:  # as a journal and a reconnecting client both do
        again = settings.completed(kind, settings.checked(kind, header.loads(header.dumps(chosen), "it")))
    except tb.Error as error:
        raise AssertionError(f"{chosen} were accepted once, but not twice") from error
    assert again == chosen


DECODERS = values, headers, layouts, inserts, options, forms, bundles, deltas


def _decode(value):
    tree = codec.decode(value, LIMITS, codec.as_numpy)
    try:
        again = codec.decode(codec.Flat(tree, LIMITS).snapshot(), LIMITS)
    except tb.Error as error:
        raise AssertionError("a tree that was received cannot be sent") from error
    assert codec.same(tree, again), "a round trip changed a tree"


def _no_segment(name, size):
    raise tb.Invalid("there is no shared memory")
