"""Trees of tensors to and from a msgpack header and frames. docs/protocol.md is the specification."""

from tensorbroker._limits import ALIGN, CHUNK, DEEPEST, SHARED, SMALL, Limits, aligned
from tensorbroker.wire.codec import Revive, as_sent
from tensorbroker.wire.dtypes import EXOTIC, NAMES, Array
from tensorbroker.wire.header import Header
from tensorbroker.wire.layout import Leaf
from tensorbroker.wire.multipart import Reassembler
from tensorbroker.wire.schema import FLOAT64, INT64, SAMPLE_INFO, Column, Schema, schema_of
from tensorbroker.wire.value import Frame, Value, flat_bytes, padding, span
