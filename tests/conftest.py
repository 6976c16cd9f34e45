import pytest

import tensorbroker as tb


@pytest.fixture
def broker():
    with tb.serve() as broker:
        yield broker


@pytest.fixture
def client(broker):
    with tb.connect(broker.address) as client:
        yield client
