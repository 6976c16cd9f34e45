"""The entry points of learner and actor processes. They import torch, which nothing before them has."""

import _thread
import contextlib
import importlib.util
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

import click
import psutil

import tensorbroker as tb
from tensorbroker_workers.errors import Failure, Mistake, missing
from tensorbroker_workers.options import ActorOptions, LearnerOptions, WorkerOptions

INTERRUPTED = 130


def learner(options: LearnerOptions, *, ranked: bool = False) -> None:
    """`ranked`: as one of the ranks that torchrun has started."""
    with worker():
        from tensorbroker_workers import learner_main

        learner_main.main(options, ranked=ranked)


def actor(options: ActorOptions, *, quiet: bool = False) -> None:
    with worker():
        from tensorbroker_workers import actor_main

        actor_main.main(options, quiet=quiet)


def connect(options: WorkerOptions, name: str) -> tb.Client:
    try:
        return tb.connect(options.connect, namespace=options.namespace, key=options.key, name=name)
    except tb.Invalid as error:
        raise Mistake(str(error)) from None


@contextlib.contextmanager
def worker() -> Iterator[None]:
    """Checks what is installed, treats SIGTERM as Ctrl-C, and turns either, or a broker's error, into a plain exit."""
    for package in ("torch", "gymnasium", "matplotlib"):
        if importlib.util.find_spec(package) is None:
            raise missing(package, "workers")
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")  # else every process takes every core

    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        # One Ctrl-C can arrive twice, from the terminal and from the launcher; the echo must not cut the clean-up.
        if time.monotonic() - last > 1:
            last = time.monotonic()
            raise KeyboardInterrupt

    def repeat(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an interrupt that lands in a finalizer, and the process would run on."""
        nonlocal last
        if lost.exc_type is KeyboardInterrupt:
            last = -math.inf
            threading.Timer(0.05, _thread.interrupt_main, [signal.SIGTERM]).start()
        else:
            report(lost)

    report, sys.unraisablehook = sys.unraisablehook, repeat
    handlers = {number: signal.signal(number, interrupt) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    except KeyboardInterrupt:
        raise click.exceptions.Exit(INTERRUPTED) from None
    except tb.Error as error:
        raise Failure(str(error)) from None
    finally:
        sys.unraisablehook = report
        for number, handler in handlers.items():
            signal.signal(number, handler)


def as_command(main: Callable[[], None]) -> None:
    """Runs a child process's function, and exits as click would."""
    try:
        main()
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.exceptions.Exit as stop:
        sys.exit(stop.exit_code)


def alive(child: psutil.Process) -> bool:
    try:
        return child.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def cause(exit_code: int) -> str:
    return f"signal {-exit_code}" if exit_code < 0 else f"exit code {exit_code}"
