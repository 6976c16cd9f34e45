"""Keeps a client that lists the shards in another order out of a namespace, even one that it would use no table of.

A broker's place in a namespace is that of its tables, or if it has none, that which the connected clients gave it.
"""

import itertools
from collections.abc import Iterable

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.namespace import Namespace
from tensorbroker.protocol.server_session import Session
from tensorbroker.protocol.settings import Place, misplaced, place
from tensorbroker.wire.header import Header


def agreed_place(hello: Header, namespace: Namespace | None, connected: Iterable[Session]) -> Place | None:
    """The place that a hello gives this broker, if any. Raises if the broker has another."""
    if hello.get("shard") is None:
        return None
    asked = place("the field 'shard'", hello["shard"])
    tables = (resource.settings.get("shard") for resource in namespace.resources.values()) if namespace else ()
    clients = (s.shard for s in connected if s.namespace == hello["namespace"] and s.id != hello["client"])
    found = next(filter(None, itertools.chain(tables, clients)), asked)
    if found != asked:
        raise Invalid(misplaced(f"namespace {quote(hello['namespace'])}", found, asked))
    return asked
