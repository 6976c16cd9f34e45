"""The broker's log, as text or JSON. A record is one line, whatever a name or a traceback in it holds."""

import contextlib
import datetime
import json
import logging
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from tensorbroker._errors import Error, log
from tensorbroker.cli.options import escaped


class _Lines(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.datetime.fromtimestamp(record.created).astimezone().isoformat(timespec="milliseconds")
        fields = {"time": time, "level": record.levelname.lower(), "logger": record.name}
        fields["message"] = record.getMessage()
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        if self._as_json:
            return json.dumps(fields)
        line = f"{time} {record.levelname} {record.name}: {fields['message']} {fields.get('traceback', '')}"
        return escaped(line.rstrip(" "))


@contextlib.contextmanager
def logging_to(path: Path | None, form: str, level: str) -> Iterator[None]:
    """Sends every record, warning and failure of a thread to a file, or to standard error."""
    handler = logging.StreamHandler() if path is None else _file_handler(path)
    handler.setFormatter(_Lines(as_json=form == "json"))
    handler.setLevel(level.upper())
    with contextlib.ExitStack() as undo:
        undo.callback(handler.close)
        undo.callback(logging.root.removeHandler, handler)
        undo.callback(log.setLevel, log.level)
        undo.callback(logging.captureWarnings, False)
        undo.callback(setattr, threading, "excepthook", threading.excepthook)
        logging.root.addHandler(handler)
        log.setLevel(level.upper())  # Only our logger gets the level: other libraries' debugging would bury ours.
        logging.captureWarnings(True)
        threading.excepthook = lambda failure: log.error("a thread failed", exc_info=failure.exc_value)
        yield


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def _file_handler(path: Path) -> logging.Handler:
    from logging.handlers import WatchedFileHandler

    class Handler(WatchedFileHandler):
        """Starts a new file when logrotate has moved the old one."""

        def emit(self, record: logging.LogRecord) -> None:
            with contextlib.suppress(OSError):  # A log whose folder is gone is no reason to stop the broker.
                os.close(open_for_append(path))
                super().emit(record)

    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        os.close(open_for_append(path))
        return Handler(path, encoding="utf-8")
    except OSError as error:
        raise Error(f"cannot write the log file {path}: {error.strerror}") from None
