"""Looking at a broker's data. It creates nothing, consumes nothing, and moves no limiter and no counter."""

from collections.abc import Iterator
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.core.engine import Engine
from tensorbroker.core.resource import Resource
from tensorbroker.protocol import Reply, integer
from tensorbroker.wire import Header


def survey(engine: Engine, now: float) -> Iterator[dict[str, Any]]:
    """Describes the resources one at a time, since a large table takes milliseconds."""
    for namespace in list(engine.namespaces.values()):
        for resource in filter(None, map(namespace.resources.get, list(namespace.resources))):
            if not resource.vacant:
                yield _describe(resource, now)


def peek(engine: Engine, args: Header) -> Reply:
    namespace = engine.namespaces.get(args["namespace"])
    resource = namespace.resources.get((args["kind"], args["resource"])) if namespace else None
    if resource is None:
        raise Invalid(f"namespace {quote(args['namespace'])} has no {quote(args['kind'])} {quote(args['resource'])}")
    return resource.peek(integer("start", args["start"], least=0), integer("count", args["count"]))


def _describe(resource: Resource, now: float) -> dict[str, Any]:
    stats = resource.stats(now)
    described = {"namespace": resource.namespace.name, "kind": resource.kind, "name": resource.name}
    described |= {key: stats[key] for key in ("size", "version", "fields") if key in stats}
    size = stats.get("stored_bytes", resource.account.bytes)
    return described | {"bytes": size, "settings": resource.settings} | resource.describe()
