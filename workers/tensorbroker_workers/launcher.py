"""`train`: a broker, a learner and its actors, as child processes that never outlive this one."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from multiprocessing.process import BaseProcess

import click
import psutil

import tensorbroker as tb
from tensorbroker_workers import process
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.options import ActorOptions, LearnerOptions

POLL_SECONDS = 0.2
GRACE_SECONDS = 10.0  # An interrupted learner has this long to write its results.
GOODBYE_SECONDS = 3.0  # Meanwhile, the actors have this long to leave the broker.
# Without this variable, a spawned Python starts by importing from the current folder, such as a user's `signal.py`.
_SAFE_PATH = "PYTHONSAFEPATH"


def train(options: LearnerOptions, actors: int, shards: int) -> None:
    with process.worker(), contextlib.ExitStack() as children:
        from tensorbroker_workers import task

        task.find_env(options)  # A bad environment or network is refused once here, rather than by every child.
        os.environ.pop("TENSORBROKER_KEY", None)  # The key is another broker's, and the children would inherit it.
        brokers = [children.enter_context(tb.serve()) for _ in range(shards)]
        for broker in brokers:
            click.echo(f"Live page: {broker.http}/")
        address = ",".join(broker.address for broker in brokers)
        each_actor = [options.actor(index, address) for index in range(actors)]
        actor_processes = [children.enter_context(_child(actor.name, actor)) for actor in each_actor]
        for broker in brokers:
            children.callback(broker.close)  # A broker closes before the actors are killed, or it would warn of each.
        learner = children.enter_context(_child("the learner", replace(options, connect=address)))
        children.callback(_stop_workers, learner, actor_processes)
        _supervise(learner, actor_processes, [psutil.Process(broker.pid) for broker in brokers])


def _supervise(learner: BaseProcess, actors: list[BaseProcess], brokers: list[psutil.Process]) -> None:
    """Returns when the learner has finished, and raises as soon as any process has failed."""
    while learner.exitcode != 0:
        for child in (learner, *actors):
            if child.exitcode in (Mistake.exit_code, Failure.exit_code):  # The child has printed its error.
                raise click.exceptions.Exit(child.exitcode)
            if child.exitcode:
                raise Failure(f"{child.name} died with {process.cause(child.exitcode)}")
        if not all(map(process.alive, brokers)):
            raise Failure("the broker died" if len(brokers) == 1 else "a broker died")
        learner.join(POLL_SECONDS)


def _stop_workers(learner: BaseProcess, actors: list[BaseProcess]) -> None:
    """Asks the learner and the actors to stop, and waits a while."""
    goodbye = time.monotonic() + GOODBYE_SECONDS
    if sys.platform != "win32":  # On Windows terminate() kills, and the console passes Ctrl-C on anyway.
        for child in (learner, *actors):
            child.terminate()
            if child.pid and child.is_alive():
                os.kill(child.pid, signal.SIGCONT)  # A paused child would never handle the first signal.
    learner.join(GRACE_SECONDS)
    for actor in actors:
        actor.join(max(goodbye - time.monotonic(), 0))


@contextlib.contextmanager
def _child(name: str, options: ActorOptions | LearnerOptions) -> Iterator[BaseProcess]:
    """A process that is killed when the block ends."""
    # The child is spawned, because a fork after OpenMP has run hangs the child.
    safe_path = os.environ.get(_SAFE_PATH)
    child = multiprocessing.get_context("spawn").Process(target=_run_child, args=(options, safe_path), name=name)
    # The child inherits this, so Ctrl-C spares it while it starts.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        _set_safe_path("1")
        child.start()
    finally:
        _set_safe_path(safe_path)
        signal.signal(signal.SIGINT, handler)
    try:
        yield child
    finally:
        child.kill()
        child.join()


def _run_child(options: ActorOptions | LearnerOptions, safe_path: str | None) -> None:
    _set_safe_path(safe_path)  # The programs that an environment starts get the user's own value.
    process.run_as_child(options, _wait_for_parent)


def _set_safe_path(value: str | None) -> None:
    if value is None:
        os.environ.pop(_SAFE_PATH, None)
    else:
        os.environ[_SAFE_PATH] = value


def _wait_for_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
