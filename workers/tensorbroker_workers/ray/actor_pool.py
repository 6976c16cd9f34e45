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
from tensorbroker_workers.ray.placement import Lost, Place, place
from tensorbroker_workers.ray.slot import News, Node

T = TypeVar("T")

EARLY_DEATHS = 5  # of one actor in a row end the run,
EARLY_SECONDS = 60.0  # each within so long of its start


@dataclass(frozen=True)
class _Relay:
    address: asyncio.Future[str]
    life: asyncio.Task[str]
    """Ends when the relay does, with the cause."""


class ActorPool:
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
            await end(*keepers)
            await end(*(relay.life for relay in self._relays.values()))

    async def _keep(self, index: int) -> None:
        name, early_deaths = f"actor-{index}", 0
        for restarts in itertools.count():
            began = time.monotonic()
            try:
                async with place(name, {CLIENT_KEY: self._keys[CLIENT_KEY]}) as seat:
                    began = time.monotonic()
                    ending = await self._act(seat, index, restarts)
            except Lost as error:
                cause = error.message
            else:
                assert ending.exit_code is not None
                if ending.exit_code == 0:
                    return
                click.echo(ending.output, nl=False, err=True)
                if ending.exit_code == Mistake.exit_code:  # it has said why, and would say so again
                    raise click.exceptions.Exit(ending.exit_code)
                cause = f"{name} died with {process.cause(ending.exit_code)}"
            early_deaths = early_deaths + 1 if time.monotonic() - began < EARLY_SECONDS else 0
            if early_deaths == EARLY_DEATHS:
                raise Failure(f"{name} died {EARLY_DEATHS} times in a row, soon after its start; last, {cause}")
            click.echo(f"Restarting {name}: {cause}")

    async def _act(self, seat: Place, index: int, restarts: int) -> News:
        relay = self._relay(seat.node)
        address = await _while_alive(relay, relay.address)
        options = self._options.actor(index, ",".join([address, *self._brokers[1:]]), restarts)
        click.echo(f"{seat.name} is on {seat.node.ip}")
        acting = asyncio.create_task(seat.ask("act", options))
        try:
            ending: News = await _while_alive(relay, acting)
        finally:
            await end(acting)
        return ending

    def _relay(self, node: Node) -> _Relay:
        if node not in self._relays or self._relays[node].life.done():
            address = asyncio.Future[str]()
            self._relays[node] = _Relay(address, asyncio.create_task(self._run_relay(node, address)))
        return self._relays[node]

    async def _run_relay(self, node: Node, address: asyncio.Future[str]) -> str:
        try:
            async with place(f"the relay on {node.ip}", self._keys, on=node) as relay:
                address.set_result((await relay.ask("serve", self._brokers[0]))[0])
                await relay.ask("outlive")
        except Lost as error:
            return error.message
        return f"{relay.name} died"


async def _while_alive(relay: _Relay, work: asyncio.Future[T]) -> T:
    either: list[asyncio.Future[Any]] = [work, relay.life]
    await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
    if not work.done():
        raise Lost(relay.life.result())
    return work.result()


async def end(*tasks: asyncio.Task[Any]) -> None:
    """Cancels tasks, and waits for their clean-up."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
