"""A stream of equal values borrows its next segment ahead, and gives it back when the stream ends."""

import sys

import numpy as np
import pytest

from tensorbroker.client import borrower
from tensorbroker.protocol.call import DISCARDED
from tests.helpers import until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")


def test_a_segment_that_was_asked_for_ahead_serves_only_its_own_size(client, monkeypatch):
    monkeypatch.setattr(borrower, "_STREAM", 60)
    store, ahead = client.store(), client._connector.connection._borrower._ahead
    sizes = [1 << 16] * 3 + [1 << 18] * 2 + [1 << 17]
    for index, (size, expected) in enumerate(zip(sizes, [0, 1, 1, 0, 1, 0], strict=True)):
        store[str(index)] = np.full(size, index)
        assert len(ahead) == expected
    assert [(store[str(index)] == index).sum() for index in range(len(sizes))] == sizes


def test_the_last_one_goes_back_to_the_broker(connect, broker, monkeypatch):
    monkeypatch.setattr(borrower, "_STREAM", 0.3)
    client = connect(broker.address)
    store, ahead = client.store(), client._connector.connection._borrower._ahead
    until(lambda: store.update(k=np.ones(1 << 16)) or ahead)
    call = ahead[0][0]
    until(lambda: call.state is DISCARDED)
    len(store)  # which carries the release
    taken = [client._connector.connection.borrow(1 << 19) for _ in range(8)]
    assert call.result["segment"] in {value.segment for value in taken}
