"""Reaching a Ray cluster, and asking it for slots."""

import asyncio
import contextlib
import logging
import os
import socket
import sysconfig
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import click
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.ray.slot import Node, Slot

REACH_SECONDS = 5.0
NOTICE_SECONDS = 20.0  # A wait for a slot is mentioned once it has lasted this long.
CLOSE_SECONDS = 10.0


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    if address != "auto":
        _check_address(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        try:
            # Ray puts the current folder first on its workers' path, where a user's `click.py` would hide the real one.
            with contextlib.chdir(sysconfig.get_path("stdlib")):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, RuntimeError, ValueError, ImportError, RayError) as error:
            raise Failure(f"can't reach the Ray cluster at {address}: {' '.join(str(error).split())}") from None
        yield
    finally:
        ray.shutdown()


def _check_address(address: str) -> None:
    """Refuses a wrong address at once. Ray itself would retry for many minutes, even at its dashboard's port."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        if not (url.hostname and url.port):
            raise ValueError
        with socket.create_connection((url.hostname, url.port), REACH_SECONDS) as probe:
            if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true") and not _speaks_grpc(probe):
                raise ConnectionError("something else answers there; Ray's port is 6379 by default")
    except ValueError:
        raise Mistake(f"--ray takes HOST:PORT or auto, not {address!r}") from None
    except OSError as error:
        raise Failure(f"can't reach the Ray cluster at {address}: {error.strerror or error}") from None


def _speaks_grpc(probe: socket.socket) -> bool:
    """Whether HTTP/2's greeting is answered with a SETTINGS frame, whose fourth byte is 4."""
    probe.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
    with probe.makefile("rb") as reply:
        return reply.read(4)[3:] == b"\x04"


class SlotLost(Failure):
    """A slot's process or its node is gone, or a call to the slot failed."""


@dataclass(frozen=True)
class RemoteSlot:
    name: str
    node: Node
    handle: Any  # This is Ray's handle of a `Slot`.

    async def ask(self, method: str, *arguments: object) -> Any:
        return await _answer(self.name, getattr(self.handle, method).remote(*arguments))


@contextlib.asynccontextmanager
async def reserve(
    name: str, keys: dict[str, bytes], *, on: Node | None = None, gpus: int = 0
) -> AsyncIterator[RemoteSlot]:
    """A slot with a CPU of its own, wherever one is free; or one that reserves nothing, `on` a given node."""
    strategy = NodeAffinitySchedulingStrategy(on.id, soft=False) if on else "SPREAD"
    resources = {"num_cpus": 0 if on else 1, "num_gpus": gpus, "scheduling_strategy": strategy}
    slot: Any = ray.remote(Slot).options(max_concurrency=2, **resources).remote()
    try:
        notice = f"Waiting for Ray to find {'a worker' if on else 'a GPU and a CPU' if gpus else 'a CPU'} for {name}."
        timer = asyncio.get_running_loop().call_later(NOTICE_SECONDS, click.echo, notice)
        try:
            node = await _answer(name, slot.open.remote(keys))
        finally:
            timer.cancel()
        try:
            yield RemoteSlot(name, node, slot)
        finally:
            with contextlib.suppress(RayError, TimeoutError):
                await asyncio.wait_for(slot.close.remote(), CLOSE_SECONDS)
    finally:
        ray.kill(slot)


async def _answer(name: str, call: Any) -> Any:
    try:
        return await call
    except RayError as error:
        # A remote traceback ends with its cause. Ray's own account of a death is long, and starts with it.
        lines = str(error).strip().splitlines()
        remote = any(line.startswith('  File "') for line in lines)
        raise SlotLost(f"Ray lost {name}: {lines[-1 if remote else 0]}") from None
