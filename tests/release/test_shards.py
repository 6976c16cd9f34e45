"""Clients of both versions share a table that is spread over a released broker and one of today's."""

import pytest

from tests.release.routes import Route

pytestmark = [pytest.mark.system, pytest.mark.parametrize("route", [Route("released"), Route("current")], ids=str)]


@pytest.fixture
def address(network, route):
    """The route's broker is the first shard, and the broker of the other version is the second."""
    other = Route("current" if route.broker == "released" else "released")
    return [network.server(each).address for each in (route, other)]


@pytest.mark.parametrize("table", ["uniform", "prioritized"])
def test_a_sharded_table_is_sampled_as_one(writer, reader, address, connect, namespace, table):
    writer.run("tables.write", table)
    for shard in address:
        assert connect(shard).stats()["namespaces"][namespace]["replay"][table]["size"] > 0
    ids = reader.run("tables.check", table)
    if table == "prioritized":
        writer.run("tables.update", ids)
        assert reader.run("tables.check", table, True) == ids
