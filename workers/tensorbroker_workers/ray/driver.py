"""The command's own process: it places the others, shows the learner's progress, and takes everything down again."""

import asyncio
import contextlib
import signal
from dataclasses import replace

import click

from tensorbroker_workers import process
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.files import require_writable
from tensorbroker_workers.options import LearnerOptions
from tensorbroker_workers.ray import outputs
from tensorbroker_workers.ray.actor_pool import ActorPool, cancel
from tensorbroker_workers.ray.folder import CLIENT_KEY, make_keys
from tensorbroker_workers.ray.placement import RemoteSlot, connected, reserve
from tensorbroker_workers.ray.slot import JobStatus

GRACE_SECONDS = 30.0  # An interrupted learner's results have this long to be written and to arrive.


def train(options: LearnerOptions, actors: int, shards: int, address: str) -> None:
    with process.worker(), connected(address):
        files = outputs.pack(options.out, resume=options.resume)
        if options.tensorboard:
            require_writable(options.tensorboard)
        try:
            asyncio.run(_train(options, actors, shards, make_keys(), files))
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


async def _train(
    options: LearnerOptions, actors: int, shards: int, keys: dict[str, bytes], files: dict[str, bytes]
) -> None:
    _cancel_on_signals()
    async with contextlib.AsyncExitStack() as stack:
        options, gpus = _with_gpus(options)
        learner = await stack.enter_async_context(reserve("the learner", {CLIENT_KEY: keys[CLIENT_KEY]}, gpus=gpus))
        click.echo(f"The learner is on {learner.node.ip}")

        brokers, addresses = [], []
        for index in range(shards):
            # The first broker shares the learner's node, so that batches and weights pass through shared memory.
            name, node = f"broker-{index}", None if index else learner.node
            broker = await stack.enter_async_context(reserve(name, keys, on=node))
            brokers.append(broker)
            address, page = await broker.ask("serve")
            addresses.append(address)
            click.echo(f"{name} is at {address}. Live page, on that node: {page}")

        await learner.ask("learn", replace(options, connect=",".join(addresses)), files)
        learning = asyncio.create_task(_follow(learner, options))
        others = [asyncio.create_task(_watch(broker)) for broker in brokers]
        others.append(asyncio.create_task(ActorPool(options, keys, addresses).run(actors)))
        stack.push_async_callback(cancel, learning, *others)
        try:
            pending = {learning, *others}
            while learning in pending:
                done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
                for task in done:
                    task.result()
        finally:
            if not learning.done():
                learner.handle.interrupt.remote()
                await asyncio.wait([learning], timeout=GRACE_SECONDS)


def _with_gpus(options: LearnerOptions) -> tuple[LearnerOptions, int]:
    """The learner's options, and the GPUs to reserve. The learner sees only Ray's choice, so an index is dropped."""
    kind = options.device.partition(":")[0]
    return (replace(options, device=kind), 1) if kind in ("cuda", "xpu") else (options, 0)


async def _follow(learner: RemoteSlot, options: LearnerOptions) -> None:
    """Passes on what the learner prints and writes, until it ends."""
    status = JobStatus(None, "", {})
    while status.exit_code is None:
        status = await learner.ask("follow")
        outputs.apply(options.out, status.files)
        if options.tensorboard:
            outputs.append(options.tensorboard, status.events)
        click.echo(status.output, nl=False)
    if status.exit_code in (Mistake.exit_code, Failure.exit_code, process.INTERRUPTED):  # The learner has printed why.
        raise click.exceptions.Exit(status.exit_code)
    if status.exit_code:
        raise Failure(f"the learner died with {process.cause(status.exit_code)}")


async def _watch(broker: RemoteSlot) -> None:
    await broker.ask("wait_for_exit")
    raise Failure(f"{broker.name} died")


def _cancel_on_signals() -> None:
    """The first signal cancels the running task. Later ones must not cut its clean-up short, which is bounded."""
    task = asyncio.current_task()
    assert task
    for number in signal.SIGINT, signal.SIGTERM:
        asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
