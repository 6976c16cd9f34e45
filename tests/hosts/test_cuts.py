"""A link that drops every packet, and tells neither end."""

from typing import Any, NamedTuple

import pytest

from tests.helpers import PATIENCE, until
from tests.hosts.roles import LARGE, LOCAL, Ledger, User, serve

pytestmark = pytest.mark.system


class Site(NamedTuple):
    hub: Any
    edge: Any
    address: str  # for the edge's clients
    observer: Any

    def until_lost(self, name):
        until(lambda: name not in self.observer.clients())


@pytest.fixture(params=["direct", "relayed"])
def site(network, request):
    hub, edge = network.host(), network.host(rate="200mbit")
    address = serve(hub, lease=3)
    if request.param == "relayed":
        serve(edge, upstream=address)
    return Site(hub, edge, address if request.param == "direct" else LOCAL, hub.make(User, LOCAL))


def test_a_cut_amid_writes_loses_none_and_applies_none_twice(site):
    writer, auditor = site.edge.make(Ledger, site.address, name="writer"), site.hub.make(Ledger, LOCAL)
    writer.keep_writing()
    until(lambda: min(auditor.applied()) > 10)
    with site.edge.cut():
        site.until_lost("writer")
        before = max(auditor.applied())
    until(lambda: min(auditor.applied()) > before + 10)
    auditor.audit(writer.stop())


def test_writes_whose_replies_were_lost_are_not_applied_again(site):
    writer, auditor = site.edge.make(Ledger, site.address, name="writer"), site.hub.make(Ledger, LOCAL)
    auditor.ready(), writer.write()
    with site.edge.deaf():
        second = writer.start("write")
        until(lambda: auditor.applied() == (2, 2, 2))
        site.until_lost("writer")
        assert not second.done()
    second.result(PATIENCE)
    writer.write()
    auditor.audit(3)


def test_a_version_that_a_cut_interrupts_arrives_whole_after_it(site):
    actor = site.edge.make(User, site.address, name="actor")
    actor.subscribe(4 * LARGE)
    site.observer.publish(4 * LARGE, 1)
    loaded = actor.start("load")
    until(lambda: site.edge.traffic().received > LARGE / 2)
    with site.edge.cut():
        site.until_lost("actor")
        assert not loaded.done()
    assert loaded.result(PATIENCE) == 1
