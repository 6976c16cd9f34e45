"""`train`: a broker, a learner and its actors, as child processes that never outlive this one."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.process import BaseProcess

import click
import psutil

import tensorbroker as tb
from tensorbroker_workers import process
from tensorbroker_workers.errors import Failure, Mistake
from tensorbroker_workers.options import ActorOptions, LearnerOptions

POLL_SECONDS = 0.2
GRACE_SECONDS = 10.0  # for an interrupted learner to write its results


def train(options: LearnerOptions, actors: int) -> None:
    with process.worker():
        from tensorbroker_workers import envs

        envs.find(options.env)  # refused here once, rather than by every child
        os.environ.pop("TENSORBROKER_KEY", None)  # it is another broker's, and the children would inherit it
        with tb.serve() as broker, contextlib.ExitStack() as children:
            players = []
            for index in range(actors):
                seed = options.seed << 20 | index
                asked = ActorOptions(algorithm=options.algorithm, env=options.env, seed=seed, connect=broker.address)
                act = partial(process.actor, asked, quiet=True)
                players.append(children.enter_context(_child(f"actor {index}", act)))
            learn = partial(process.learner, replace(options, connect=broker.address))
            learner = children.enter_context(_child("the learner", learn, grace=GRACE_SECONDS))
            _supervise(learner, players, psutil.Process(broker.pid))


def _supervise(learner: BaseProcess, actors: list[BaseProcess], broker: psutil.Process) -> None:
    """Returns when the learner has finished, and raises as soon as any process has failed."""
    while learner.exitcode != 0:
        for child in (learner, *actors):
            if child.exitcode in (Mistake.exit_code, Failure.exit_code):  # it has said why
                raise click.exceptions.Exit(child.exitcode)
            if child.exitcode:
                cause = f"signal {-child.exitcode}" if child.exitcode < 0 else f"exit code {child.exitcode}"
                raise Failure(f"{child.name} died with {cause}")
        if not _alive(broker):
            raise Failure("the broker died")
        learner.join(POLL_SECONDS)


def _alive(child: psutil.Process) -> bool:
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextlib.contextmanager
def _child(name: str, main: Callable[[], None], grace: float = 0.0) -> Iterator[BaseProcess]:
    """A process that is asked to stop when the block ends, and killed after `grace` seconds."""
    # Spawned, because a fork after OpenMP has run hangs the child.
    child = multiprocessing.get_context("spawn").Process(target=_child_main, args=(main,), name=name)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # inherited, so Ctrl-C spares a child still starting up
    try:
        child.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    try:
        yield child
    finally:
        try:
            if grace and sys.platform != "win32":  # where terminate() kills, and the console passes Ctrl-C on
                child.terminate()
            child.join(grace)
        finally:
            child.kill()
            child.join()


def _child_main(main: Callable[[], None]) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    try:
        main()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.exceptions.Exit as stop:
        sys.exit(stop.exit_code)


def _die_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
