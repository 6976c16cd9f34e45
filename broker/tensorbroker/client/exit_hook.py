"""Runs a function as the process ends, once the user's threads have.

The children of `multiprocessing` skip `atexit`, so the hook is one of that module's finalizers. A child runs those as
soon as its target returns, and joins its threads only afterwards. The hook then starts one more, to outlast the others.
"""

import multiprocessing.util
import threading
from collections.abc import Callable

from tensorbroker import _posix
from tensorbroker.client import crash


class _LastThread(threading.Thread):
    pass


class ExitHook:
    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._finalizer: multiprocessing.util.Finalize[None] | None = None
        _posix.around_fork(in_child=self._forget)
        multiprocessing.util.register_after_fork(self, ExitHook.arm)  # A forkserver's child drops its finalizers.

    def arm(self) -> bool:
        """Has the action run at exit. Returns False if the exit has come too far for that."""
        if self._finalizer is None or not self._finalizer.still_active():
            self._finalizer = multiprocessing.util.Finalize(None, self._run, exitpriority=100)
            crash.watch_child()
        caller = threading.current_thread()
        if caller.is_alive() and not multiprocessing.util.is_exiting():  # The main thread is not alive during atexit.
            return True
        return caller in _working_threads() and self._defer()

    def _forget(self) -> None:
        self._finalizer = None

    def _run(self) -> None:
        crash.look()
        if not (_working_threads() and threading.main_thread().is_alive() and self._defer()):
            self._action()

    def _defer(self) -> bool:
        try:
            _LastThread(target=self._outlast, name="tensorbroker-exit", daemon=False).start()
        except RuntimeError:  # Some versions of Python start no thread once the exit has begun.
            return False
        return True

    def _outlast(self) -> None:
        while working := [thread for thread in _working_threads() if thread.is_alive()]:
            working[0].join()
        self._action()


def _working_threads() -> list[threading.Thread]:
    """The threads that the exit waits for."""
    others = (thread for thread in threading.enumerate() if thread is not threading.main_thread())
    return [thread for thread in others if not (thread.daemon or isinstance(thread, _LastThread))]
