"""One snapshot of the broker, as `client.stats()` and `GET /stats` give it. docs/stats.md lists its keys."""

import dataclasses
import functools
import importlib.metadata
import os
import time
from typing import Any

import psutil

from tensorbroker.core.engine import Engine
from tensorbroker.journal.journal import Journal
from tensorbroker.memory.pool import Pool
from tensorbroker.protocol.session import Session
from tensorbroker.server.roster import Roster
from tensorbroker.wire.limits import Limits

_version = functools.cache(importlib.metadata.version)


@functools.cache
def limits(chosen: Limits) -> dict[str, int]:
    return dataclasses.asdict(chosen)


def snapshot(engine: Engine, roster: Roster, pool: Pool, uptime: float, now: float) -> dict[str, Any]:
    budget, recorder = engine.commons.budget, engine.commons.recorder
    return {
        "broker": {
            "version": _version("tensorbroker"),
            "pid": os.getpid(),
            "uptime": uptime,
            "cpu_seconds": time.process_time(),
            "rss_bytes": psutil.Process().memory_info().rss,
            "bytes": budget.used,
            "max_memory": budget.limit,
            "waiting_bytes": engine.waiting_bytes,
            "shm": {"segments": len(pool), "bytes": pool.bytes, "created": pool.created},
            "journal": recorder.stats() if isinstance(recorder, Journal) else None,
            "limits": limits(engine.commons.limits),
        },
        "namespaces": {name: namespace.stats(now) for name, namespace in engine.namespaces.items()},
        "clients": [_client(session, now) for session in roster.connected.values()],
    }


def _client(session: Session, now: float) -> dict[str, Any]:
    return {
        "name": session.name,
        "namespace": session.namespace,
        "host": session.host,
        "pid": session.pid,
        "transport": "shm" if session.local else "tcp",
        "silent_seconds": now - session.heard,
        "waiting": len(session.open),
        "bytes_in": session.bytes_in.total,
        "bytes_in_rate": session.bytes_in.rate(now),
        "bytes_out": session.bytes_out.total,
        "bytes_out_rate": session.bytes_out.rate(now),
    }
