"""From what recovery found to logs that can be written to: torn tails cut, garbage deleted, salvage written anew."""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

from tensorbroker.core.replay.table import Table
from tensorbroker.core.resource import Context, Resource
from tensorbroker.journal import folder
from tensorbroker.journal.keyed import KeyedLog
from tensorbroker.journal.log import Volume
from tensorbroker.journal.recovery import REMOVED, Found, Recovery
from tensorbroker.journal.table import TableLog
from tensorbroker.journal.writer import DiskWriter
from tensorbroker.protocol.server_session import Session
from tensorbroker.wire.header import Header

log = logging.getLogger("tensorbroker")

ResourceLog = KeyedLog | TableLog
Remember = Callable[[str, int, float, Header], Session]
"""Keeps a reply for a client of the last run, given the client, the request, its patience and the result."""


def reopen(
    recovery: Recovery, path: Path, writer: DiskWriter, context: Context, remember: Remember, now: float
) -> tuple[KeyedLog, dict[Resource, ResourceLog]]:
    """The broker's own log, and each resource's."""
    logs: dict[Resource | None, ResourceLog] = {}
    for found in recovery.volumes:
        if found.identified:
            origin = context.stamp(now) if found.damage else folder.kind_and_origin(found.path)[1]
            volume = volume_for(path, writer, found.resource, origin, found.path.name if found.damage else None)
            for client, request_id, patience, result in found.receipts:
                volume.receipts[remember(client, request_id, patience, result), request_id] = result
            logs[found.resource] = _salvage(found, volume, origin) if found.damage else _continue(found, volume)
    own = logs.pop(None, None) or KeyedLog(volume_for(path, writer, None, context.stamp(now)))
    assert isinstance(own, KeyedLog)
    for found in recovery.volumes:
        if not found.identified:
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


def volume_for(
    path: Path, writer: DiskWriter, resource: Resource | None, origin: int, replaces: str | None = None
) -> Volume:
    def identity() -> Header:
        if resource is None:
            return {"replaces": replaces}
        storage = resource.storage if isinstance(resource, Table) else None
        schema = None if storage is None else storage.schema.data
        names = {"namespace": resource.namespace.name, "name": resource.name}
        return {**names, "settings": resource.settings, "schema": schema, "replaces": replaces}

    return Volume(path / folder.volume_name(resource.kind if resource else "broker", origin), writer, identity)


def _continue(found: Found, volume: Volume) -> ResourceLog:
    for unfinished in found.path.glob("*.tmp"):
        volume.do(functools.partial(unfinished.unlink, missing_ok=True))
    if isinstance(found.resource, Table):
        return TableLog(volume, found.resource, found.files[".log"], found.files[".pri"])
    return KeyedLog(volume, found.index, found.files[".log"])


def _salvage(found: Found, volume: Volume, origin: int) -> ResourceLog:
    """Writes all that was read into a new volume. The old one is set aside only after that."""
    fresh: ResourceLog
    if found.resource is not None:
        found.resource.origin = origin  # items may have new numbers, and weights an older version
    if isinstance(found.resource, Table):
        fresh = TableLog(volume, found.resource)
        fresh.write_all()
    else:
        fresh = KeyedLog(volume)
        fresh.write_all(found.index.contents())
    fresh.log.sync()
    _set_aside(found.path, volume)
    return fresh


def _set_aside(damaged: Path, volume: Volume) -> None:
    aside = damaged.parent / folder.DAMAGED
    volume.do(functools.partial(aside.mkdir, mode=0o700, exist_ok=True))
    volume.do(functools.partial(damaged.rename, aside / damaged.name))
    volume.sync_folder(damaged.parent)
