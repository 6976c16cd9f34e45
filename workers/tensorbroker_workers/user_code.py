"""The user's own modules, which `--env` and `--network` name: finding them, and showing how they failed.

A process imports only what its own command line names, and never a name from a checkpoint or from the broker.
"""

import contextlib
import importlib
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from tensorbroker_workers.errors import Mistake

_MACHINERY = str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen importlib"


def search_last(folder: str) -> None:
    """Lets imports find the folder's modules. It comes last, so a `queue.py` there hides nothing that is installed."""
    if folder not in sys.path:
        sys.path.append(folder)


def import_module(name: str, failure: str) -> ModuleType:
    """Imports a module, or raises a `Mistake` that starts with `failure`."""
    if not name or name.startswith(".") or "/" in name or "\\" in name:
        raise Mistake(
            f"{failure}: {name!r} is not a module's name, such as nets for nets.py, or my.nets for my/nets.py"
        )
    with reporting(failure):
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # The module is there, and one of its own imports failed.
                raise
    hint = "; leave out the .py" if name.endswith(".py") else hidden_note(name)
    raise Mistake(f"{failure}: no module {name} is installed, or is in the current folder{hint}")


def hidden_note(name: str) -> str:
    """The end of an error's message, if a module in the current folder has lost its name to an installed one."""
    top = name.partition(".")[0]
    found = sys.modules.get(top)
    for own in Path(f"{top}.py"), Path(top, "__init__.py"):
        if found and own.is_file() and own.resolve() != Path(getattr(found, "__file__", None) or "").resolve():
            return f"; Python has another module named {top}, which hides your {own}, so rename yours"
    return ""


@contextlib.contextmanager
def reporting(failure: str) -> Iterator[None]:
    """Turns an exception into a `Mistake` that starts with `failure`, and shows the traceback of the user's part."""
    try:
        yield
    except Mistake:
        raise
    except (Exception, SystemExit) as error:  # A script that parses its arguments on import exits.
        report = traceback.TracebackException.from_exception(error)
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_MACHINERY)]
        raise Mistake(f"{failure}:\n{''.join(report.format()).rstrip()}") from None
