"""The warning for a table that stores images whole."""

import logging

from tensorbroker._errors import quote
from tensorbroker.wire.schema import Schema

_IMAGE = 4096  # A field of integers looks like an image from this many bytes on.


def hint_at_frames(table: str, schema: Schema) -> None:
    images = {
        field: 3 if len(shape) > 2 and shape[-1] <= 4 else 2
        for field, (dtype, shape, nbytes) in zip(schema.names, schema.columns, strict=True)
        if len(shape) >= 2 and nbytes >= (_IMAGE if dtype.kind in "iub" else 4 * _IMAGE)
    }
    if images:
        message = "replay %s stores image fields whole; create it with frames=%s to send and store each frame once"
        logging.getLogger("tensorbroker").warning(message, quote(table), quote(images))
