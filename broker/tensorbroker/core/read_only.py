"""What a read-only key may not do with an operation that is otherwise harmless, since others would notice it.

The check is made at every try of a request, because its resource may be created or replaced while it waits.
"""

from tensorbroker._errors import quote
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Resource
from tensorbroker.protocol import Request, RequestState, settings


def make_unnoticeable(request: Request, resource: Resource | None, passed: settings.Settings) -> None:
    """Raises if the request would change something, and takes out of it the hints that would."""
    args, refusal = request.args, request.session.rights.refusal
    if resource is None:
        if passed and settings.creates(request.kind, passed) and request.state is not RequestState.DORMANT:
            raise refusal(f"create {request.kind} {quote(request.name)}; pass only the name to wait for its creator")
    elif isinstance(resource, Table):
        if resource.schema is None and ("like" in passed or args.get("schema")):
            raise refusal(f"fix the fields of {resource}, which has none yet; leave out like=")
        args.pop("tuple_names", None)
        if request.operation.draws:
            if resource.settings["samples_per_insert"] is not None:
                raise refusal(f"sample {resource}, which would move its rate limiter; scan() moves nothing")
            if resource.settings.get("seed") is not None:
                raise refusal(f"sample {resource}, which would change what its seed gives others; scan() does not")
            # A shard keeps the default priority that it was last told, and counts only the samples that it serves.
            args |= {"highest": resource.selector.weigh()[2], "excess": None, "charge": args.get("count")}
