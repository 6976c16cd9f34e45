"""Opens logs to write to. It cuts the torn tails that recovery found, deletes garbage, and rewrites damaged volumes."""

import functools
from collections.abc import Callable
from pathlib import Path

from tensorbroker._errors import log
from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Context, Resource
from tensorbroker.journal import folder
from tensorbroker.journal.keyed import Index, KeyedLog
from tensorbroker.journal.log import Volume
from tensorbroker.journal.recovery import CONTENTS, REMOVED, Contents, Recovery
from tensorbroker.journal.table import TableLog
from tensorbroker.journal.writer import DiskWriter
from tensorbroker.protocol import Session
from tensorbroker.wire import Header

ResourceLog = KeyedLog | TableLog
Remember = Callable[[str, int, float, Header], Session]
"""Keeps a reply for a client of the last run, given the client, the request, its patience and the result."""


def reopen(
    recovery: Recovery, path: Path, writer: DiskWriter, context: Context, remember: Remember, now: float
) -> tuple[KeyedLog, dict[Resource, ResourceLog]]:
    """Returns the broker's own log, and each resource's."""
    logs: dict[Resource | None, ResourceLog] = {}
    for found in recovery.volumes:
        if found.contents is None:
            continue
        origin = context.new_origin(now) if found.damage else folder.kind_and_origin(found.path)[1]
        volume = _volume(path, writer, found.resource, origin, found.path.name if found.damage else None)
        for client, request_id, patience, result in found.receipts:
            volume.receipts[remember(client, request_id, patience, result), request_id] = result
        if found.damage:
            if found.resource is not None:
                found.resource.renumber(origin)
            logs[found.resource] = fresh = found.contents.open(volume, {})
            fresh.write_all()
            fresh.log.sync()  # The damaged volume is set aside only once the new one is safe.
            _set_aside(found.path, volume)
        else:
            for unfinished in found.path.glob("*.tmp"):
                volume.do(functools.partial(unfinished.unlink, missing_ok=True))
            logs[found.resource] = found.contents.open(volume, found.files)
    own = logs.pop(None, None) or KeyedLog(_volume(path, writer, None, context.new_origin(now)), Index(), {})
    assert isinstance(own, KeyedLog)
    for found in recovery.volumes:
        if found.contents is None:
            _set_aside(found.path, own.volume)
    for garbage in recovery.garbage:
        own.volume.erase(garbage)
    own.drop([key for key in own.index.entries if str(key).startswith(REMOVED)])
    own.commit({})
    for report in recovery.torn:
        log.warning("%s, which was cut", report)
    for report in (report for found in recovery.volumes for report in found.damage):
        log.warning("%s; the rest was salvaged, and the original is in %s", report, path / folder.DAMAGED)
    return own, {resource: found for resource, found in logs.items() if resource is not None}


def new_log(path: Path, writer: DiskWriter, resource: Resource) -> ResourceLog:
    empty: Contents = CONTENTS[resource.kind](resource, resource.context.limits)
    return empty.open(_volume(path, writer, resource, resource.origin), {})


def identity_of(owner: Resource | None, replaces: str | None = None) -> Header:
    """What a `begin` record says of a resource, or with None of the broker's own volume."""
    if owner is None:
        return {"replaces": replaces}
    names = {
        "namespace": owner.namespace.name,
        "name": owner.name,
        **({"finished": True} if owner.finished else {}),
        **({"leaps": list(owner.leaps)} if isinstance(owner, Table) and owner.leaps else {}),
    }
    return {**names, "settings": owner.settings, **owner.structure, "replaces": replaces}


def _volume(path: Path, writer: DiskWriter, owner: Resource | None, origin: int, replaces: str | None = None) -> Volume:
    identity = functools.partial(identity_of, owner, replaces)
    return Volume(path / folder.volume_name(owner.kind if owner else folder.OWN, origin), writer, identity)


def _set_aside(damaged: Path, volume: Volume) -> None:
    aside = damaged.parent / folder.DAMAGED
    volume.do(functools.partial(aside.mkdir, mode=0o700, exist_ok=True))
    volume.do(functools.partial(damaged.rename, aside / damaged.name))
    volume.sync_folder(damaged.parent)
