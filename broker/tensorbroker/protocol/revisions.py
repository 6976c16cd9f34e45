"""What each revision of the wire added. A peer ignores the fields that it does not know, and so could not object.

So a client refuses to send what its broker or relay lacks, and a broker keeps a client from a resource whose settings
that client lacks. A peer that names no revision has the first.
"""

from tensorbroker._errors import Invalid
from tensorbroker.protocol.settings import Settings
from tensorbroker.wire import Header, header as headers

REVISION = 4

INLINE, BUNDLES, TEXT = "inline values", "bundles", "text in tables"
DELTAS, STREAMS = "weights.publish base", "weights.fetch stream"

_ADDITIONS = {
    2: (
        INLINE,
        BUNDLES,
        "store.list",
        "queue.put runs",
        "queue.get max_wait",
        "queue.get batches",
        "queue.get ack",
        "queue.finish",
    ),
    3: (
        TEXT,
        *(f"replay {setting}" for setting in ("length", "stride", "pad", "seed", "ragged")),
        "replay.insert steps",
        "replay.insert unpaced",
        "replay.insert apart",
        "replay.assign",
        "replay.scan",
        "replay.discard",
    ),
    4: (DELTAS, STREAMS, "broker.backup"),
}

ADDED = {addition: revision for revision, additions in _ADDITIONS.items() for addition in additions}
"""The revision that brought each operation ("kind.verb"), field ("kind.verb field") or setting ("kind setting").

A field or a setting that is None is not in use, so None must stand for what the earlier revisions did.
"""

HINTS = {
    "replay.insert continues",
    "replay.insert heaviest",
    "replay.open tuple_names",
    "queue.get runs",
    "queue.get waiting",
    "store.get cache",
    "store.keys cache",
    "weights.fetch base",
}
"""Fields that are sent to a peer of any revision, since one that ignores them does no worse than it always did."""


def relayed(welcome: Header) -> int:
    """The lowest revision among this process and the relays that a welcome has passed. The first one writes True."""
    return min(int(welcome.get("relay") or REVISION), REVISION)


def lacking(welcome: Header) -> dict[str, str]:
    """The additions that a client must not use, each with the peer that lacks it."""
    peers = ("relay", relayed(welcome)), ("broker", welcome.get("revision", 1))
    return {addition: peer for peer, revision in peers for addition, since in ADDED.items() if since > revision}


def require_support(request: Header, lacked: dict[str, str]) -> None:
    passed = headers.loads(request["settings"], "the settings") if request.get("settings") else {}
    op = request["op"]
    for used in op, *_in_use(op, request), *_in_use(op.partition(".")[0], passed):
        if used in lacked:
            raise too_old(lacked[used], used)


def too_old(peer: str, addition: str) -> Invalid:
    return Invalid(f"the {peer} is too old for {addition}; upgrade tensorbroker where it runs")


def needed_by(kind: str, settings: Settings) -> int:
    """The revision that a client needs in order to use a resource."""
    return max((ADDED.get(setting, 1) for setting in _in_use(kind, settings)), default=1)


def _in_use(owner: str, fields: Header) -> list[str]:
    return [f"{owner} {name}" for name, value in fields.items() if value is not None]
