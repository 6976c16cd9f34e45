"""The actors of a run, and a relay on each of their nodes. Whichever of them dies is replaced."""

import asyncio
import itertools
import time
from dataclasses import dataclass
from typing import Any, TypeVar

import click

from tensorbroker_workers import process
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.options import LearnerOptions
from tensorbroker_workers.ray.folder import CLIENT_KEY
from tensorbroker_workers.ray.placement import RemoteSlot, SlotLost, reserve
from tensorbroker_workers.ray.slot import JobStatus, Node

T = TypeVar("T")

EARLY_DEATHS = 5  # The run ends when one actor dies early so many times in a row.
EARLY_SECONDS = 60.0  # A death is early if it comes within this time of the actor's start.


@dataclass(frozen=True)
class _Relay:
    address: asyncio.Future[str]
    life: asyncio.Task[str]  # This task ends when the relay does, and returns the cause.


class ActorPool:
    """Keeps a task for each actor and the relay of each node, all on the driver's event loop."""

    def __init__(self, options: LearnerOptions, keys: dict[str, bytes], brokers: list[str]) -> None:
        self._options, self._keys, self._brokers = options, keys, brokers
        self._relays: dict[Node, _Relay] = {}

    async def run(self, actors: int) -> None:
        """Returns when every actor has seen the run finish."""
        keepers = [asyncio.create_task(self._keep(index)) for index in range(actors)]
        try:
            done, _ = await asyncio.wait(keepers, return_when=asyncio.FIRST_EXCEPTION)
            for keeper in done:
                keeper.result()
        finally:
            await cancel(*keepers)
            await cancel(*(relay.life for relay in self._relays.values()))

    async def _keep(self, index: int) -> None:
        name, early_deaths = f"actor-{index}", 0
        for restarts in itertools.count():
            began = time.monotonic()
            try:
                async with reserve(name, {CLIENT_KEY: self._keys[CLIENT_KEY]}) as slot:
                    began = time.monotonic()
                    ending = await self._act(slot, index, restarts)
            except SlotLost as error:
                cause = error.message
            else:
                assert ending.exit_code is not None
                if ending.exit_code == 0:
                    return
                click.echo(ending.output, nl=False, err=True)
                # The actor has printed its error, and a restart would repeat it.
                if ending.exit_code == Mistake.exit_code:
                    raise click.exceptions.Exit(ending.exit_code)
                cause = f"{name} died with {process.cause(ending.exit_code)}"
            early_deaths = early_deaths + 1 if time.monotonic() - began < EARLY_SECONDS else 0
            if early_deaths == EARLY_DEATHS:
                raise Failure(f"{name} died {EARLY_DEATHS} times in a row, soon after its start; last, {cause}")
            click.echo(f"Restarting {name}: {cause}")

    async def _act(self, slot: RemoteSlot, index: int, restarts: int) -> JobStatus:
        relay = self._relay(slot.node)
        address = await _while_alive(relay, relay.address)
        options = self._options.actor(index, ",".join([address, *self._brokers[1:]]), restarts)
        click.echo(f"{slot.name} is on {slot.node.ip}")
        acting = asyncio.create_task(slot.ask("act", options))
        try:
            ending: JobStatus = await _while_alive(relay, acting)
        finally:
            await cancel(acting)
        return ending

    def _relay(self, node: Node) -> _Relay:
        if node not in self._relays or self._relays[node].life.done():
            address = asyncio.Future[str]()
            self._relays[node] = _Relay(address, asyncio.create_task(self._run_relay(node, address)))
        return self._relays[node]

    async def _run_relay(self, node: Node, address: asyncio.Future[str]) -> str:
        try:
            async with reserve(f"the relay on {node.ip}", self._keys, on=node) as relay:
                address.set_result((await relay.ask("serve", self._brokers[0]))[0])
                await relay.ask("wait_for_exit")
        except SlotLost as error:
            return error.message
        return f"{relay.name} died"


async def _while_alive(relay: _Relay, work: asyncio.Future[T]) -> T:
    either: list[asyncio.Future[Any]] = [work, relay.life]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if not work.done():
        raise SlotLost(relay.life.result())
    return work.result()


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Cancels tasks, and waits for their clean-up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
