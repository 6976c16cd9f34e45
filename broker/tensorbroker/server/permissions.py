"""Which requests a scoped key may make, which sessions it may resume, and the log of who ended or removed what.

An operation is refused unless its declaration says that it is safe. `core/read_only.py` has the refusals that depend on
the state of a resource.
"""

from tensorbroker._errors import Invalid, Unauthorized, log, quote
from tensorbroker.monitor.connection_log import who
from tensorbroker.protocol import Reply, Request, Session
from tensorbroker.protocol.rights import Rights

_ACTIONS = {"broker.lease": "write to shared memory"}  # Users know no call by the names of these operations.


def require_permitted(request: Request) -> None:
    """Only a session that may not write, or a request to the broker itself, needs this check."""
    session, operation = request.session, request.operation
    rights = session.rights
    if request.kind != "broker" or operation.in_own_namespace:
        rights.require_sight(session.namespace)
    elif not operation.filtered:
        rights.require_sight(None)
    elif type(namespace := request.args.get("namespace")) is str:
        rights.require_sight(namespace)
    if not operation.harmless and any(key.read_only for key in rights.keys):
        op = request.args["op"]
        raise rights.refusal(
            _ACTIONS.get(op) or (f"use {op} on {quote(request.name)}" if request.name else f"use {op}")
        )


def require_resumable(session: Session, rights: Rights, namespace: str) -> None:
    """A hello that names a session ends its connection, and gets its replies and its queue items.

    Another key may do that if it could reset the namespace anyway, or if the session is an absent reader's. So a relay
    can change its key without losing its clients. Of a session that the journal restored, only the id is known.
    """
    if session.namespace not in ("", namespace):
        raise Invalid(f"this client id is in use in a namespace other than {quote(namespace)}")
    is_own = bool(session.namespace) and session.key_name == rights.name
    is_absent_reader = session.route is None and not session.may_write and rights.may_see(namespace)
    if not (is_own or is_absent_reader or rights.may_write(namespace)):
        raise Unauthorized(f"key {quote(rights.name)} cannot resume a session that another key began")


def log_ending(request: Request, reply: Reply) -> None:
    """Logs a reset, a deletion or a finish, if it took place."""
    if "error" in reply.result or "spared" in reply.result:
        return
    session, target = request.session, f"namespace {quote(request.session.namespace)}"
    if request.name:
        target = f"{request.kind} {quote(request.name)} of {target}"
    key = "no key" if session.key_name is None else f"key {quote(session.key_name)}"
    log.info("client %s with %s %s %s", who(session), key, request.operation.logged_as, target)
