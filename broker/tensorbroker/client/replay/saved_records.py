"""What the records of a saved table mean. A checksum finds damage, but any program may have written the file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from tensorbroker._errors import Invalid
from tensorbroker.client.replay.scan import Page
from tensorbroker.images import codec
from tensorbroker.protocol import settings
from tensorbroker.protocol.operations import BYTES, LIST, check_fields, optional
from tensorbroker.wire import Header, Limits, Value, schema_of


def description(path: Path, header: Header, limits: Limits) -> Header:
    """The first record, with all the settings of its table."""
    with _blaming(path):
        check_fields(header, {"schema": optional(BYTES), "tuple_names": optional(BYTES)})
        passed = settings.checked("replay", header.get("settings"))
        if not settings.creates("replay", passed):
            raise Invalid("its settings have neither capacity nor max_bytes")
        if header.setdefault("schema", None) is not None:
            schema_of(header["schema"], limits, header.get("tuple_names"))
        return header | {"settings": settings.completed("replay", passed | {"shard": None})}


def page(path: Path, saved: Header, header: Header, value: Value, limits: Limits) -> Page:
    """Any later record. Its items have the fields that `saved` describes, and all their images can be expanded."""
    with _blaming(path):
        if saved["schema"] is None:
            raise Invalid("it has items, but no schema")
        own = {"schema": header.get("schema", saved["schema"]), "sections": header.get("sections")}
        check_fields(own, {"schema": BYTES, "sections": optional(LIST)})
        if own["schema"] != saved["schema"]:
            schema_of(saved["schema"], limits).require(schema_of(own["schema"], limits))
        found = Page.read(saved | own | {"count": settings.integer("count", header.get("count"))}, value, limits)
        _check_images(found)
        return found


def _check_images(page: Page) -> None:
    for images, group in zip(page.images, page.codec.groups, strict=True):
        if group.ragged:  # The broker checks what these values hold.
            codec.check_lengths(images, group, page.codec.compress)
        else:
            codec.check(images, group, page.codec.compress, page.columns)
        for places in (page.columns[field] for field in group.fields):
            if places.min() < 0 or places.max() >= len(images.lengths):
                raise Invalid("an item refers to a frame or a value that its page does not hold")
            if group.ragged and images.lengths[places].sum() > images.lengths.sum():
                raise Invalid("its items share the values of a ragged field")


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{path} is not a sound saved table: {error}") from None
