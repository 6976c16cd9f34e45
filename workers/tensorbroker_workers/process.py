"""The entry point of learner and actor processes, and their signals and exit codes. Only `run` imports torch."""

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
from tensorbroker_workers.errors import Failure, missing
from tensorbroker_workers.options import ActorOptions, LearnerOptions

INTERRUPTED = 130


def run(options: ActorOptions | LearnerOptions) -> None:
    """Runs an actor or a learner in this process."""
    with worker():
        if isinstance(options, ActorOptions):
            from tensorbroker_workers import actor_main

            actor_main.main(options)
        else:
            from tensorbroker_workers import learner_main

            learner_main.main(options)


@contextlib.contextmanager
def worker() -> Iterator[None]:
    """Checks what is installed, treats SIGTERM as Ctrl-C, and turns either, or a broker's error, into a plain exit."""
    for package in ("torch", "gymnasium", "matplotlib"):
        if importlib.util.find_spec(package) is None:
            raise missing(package, "workers")
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ.setdefault(variable, "1")  # Otherwise every process takes every core.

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


def run_as_child(options: ActorOptions | LearnerOptions, wait_for_parent: Callable[[], object]) -> None:
    """Runs an actor or a learner, and exits as click would. It dies at once if `wait_for_parent` returns."""

    def die_with_parent() -> None:
        wait_for_parent()
        os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()
    try:
        run(options)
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
