import numpy as np

from tensorbroker._limits import Limits
from tensorbroker.images.codec import codec_for
from tensorbroker.images.dedup import Deduplicator
from tensorbroker.wire.inference import infer


def test_numbers_and_floors_go_on_from_the_first():
    batches = np.random.default_rng(0).integers(0, 256, (40, 30, 64), np.uint8)
    codec = codec_for(infer({"obs": batches[0]}, Limits(), axes=1), {"obs": 1}, True)
    early, late = Deduplicator(), Deduplicator(first=1 << 40)
    for batch in batches:
        one, other = early.encode(codec, [batch]), late.encode(codec, [batch])
        assert other.floor == one.floor + (1 << 40)
        assert (np.frombuffer(other.columns[0], "<i8") == np.frombuffer(one.columns[0], "<i8") + (1 << 40)).all()
    assert one.floor > 0
