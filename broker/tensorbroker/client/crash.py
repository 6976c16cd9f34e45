"""Which exception, if any, is ending this process, so that its clients can say so as they leave.

Python keeps the one that ended a program. A child of `multiprocessing` prints its own and drops it, so it must be seen
before that: by the exit hook, which older versions run while it propagates, or else through `sys.monitoring`.
"""

import contextlib
import multiprocessing
import sys
from multiprocessing.process import BaseProcess

from tensorbroker import _posix
from tensorbroker._errors import Finished

_BOOTSTRAP = getattr(getattr(BaseProcess, "_bootstrap", None), "__code__", None)  # It runs a child's target.
_TOOL = 4  # Python reserves this id of `sys.monitoring` for no kind of tool.

_seen: list[str] = []


def name_of(error: BaseException | None) -> str | None:
    """The type of an exception that is a failure. Ctrl-C, an exit and the end of a run are ways to stop."""
    if isinstance(error, SystemExit) and error.code:  # So ends a child of `torch.multiprocessing.spawn` that raised.
        error = error.__context__
    return type(error).__name__ if isinstance(error, Exception) and not isinstance(error, Finished) else None


def of_process() -> str | None:
    """A prompt and a test runner keep their last exception too, though they outlived it."""
    last: BaseException | None = getattr(sys, "last_value", None)
    if last and last.__traceback__ and last.__traceback__.tb_frame.f_back is None and not hasattr(sys, "ps1"):
        return name_of(last)
    return _seen[0] if _seen else None


def look(*_: object) -> None:
    """Notes the exception that this thread is handling, if it has left the target of a child process."""
    error = sys.exception()
    trace = error.__traceback__ if error else None
    if trace and trace.tb_frame.f_code is _BOOTSTRAP and (name := name_of(error)):
        _seen[:] = [name]


def watch_child() -> None:
    """Only the few lines that follow the child's target are watched, so the target runs no slower."""
    if (monitoring := getattr(sys, "monitoring", None)) and _BOOTSTRAP and multiprocessing.parent_process():
        with contextlib.suppress(ValueError):  # The id is taken, perhaps by an earlier call.
            monitoring.use_tool_id(_TOOL, "tensorbroker")
            monitoring.register_callback(_TOOL, monitoring.events.LINE, look)
            monitoring.set_local_events(_TOOL, _BOOTSTRAP, monitoring.events.LINE)


_posix.around_fork(in_child=_seen.clear)
