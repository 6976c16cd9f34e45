"""`--tensorboard DIR`: a run's scalars against its environment steps, as TensorBoard's event files."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from tensorbroker_workers.errors import Mistake
from tensorbroker_workers.files import require_writable
from tensorbroker_workers.progress import Point

PROGRESS_SECONDS = 2.0


class Board:
    """Writes nothing if it has no directory, or outside `writing`. Any thread may add to it, under its lock."""

    def __init__(self, directory: Path | None) -> None:
        self._directory = directory
        self._lock = threading.Lock()
        self._writer: Any = None
        self._last = Point()  # The rates are measured from here.
        if directory:
            self._writer_class = _summary_writer()
            require_writable(directory)

    @contextlib.contextmanager
    def writing(self, origin: Point) -> Iterator[None]:
        """TensorBoard then hides what the directory has beyond `origin`: an earlier run, or work lost in a crash."""
        if self._directory:
            first_step = origin.env_steps + 1 if origin.env_steps else 0
            self._writer, self._last = self._writer_class(str(self._directory), purge_step=first_step), origin
        try:
            yield
        finally:
            with self._lock, contextlib.suppress(OSError):
                writer, self._writer = self._writer, None
                if writer:
                    writer.close()

    def add_progress(self, now: Point, *, final: bool = False) -> None:
        """Adds all but the evaluations, if that is due."""
        last, seconds = self._last, now.seconds - self._last.seconds
        if seconds < PROGRESS_SECONDS and not final:
            return
        self._last = now
        scalars = {"return/actors": now.actor_return, "run/seconds": now.seconds, "run/updates": now.updates}
        if seconds >= PROGRESS_SECONDS:
            scalars["run/env_steps_per_second"] = (now.env_steps - last.env_steps) / seconds
            scalars["run/updates_per_second"] = (now.updates - last.updates) / seconds
        self.add(now.env_steps, scalars | {f"learner/{name}": value for name, value in now.metrics.items()})

    def add(self, env_steps: int, scalars: Mapping[str, float | None]) -> None:
        with self._lock:
            if self._writer is None:
                return
            try:
                for tag, value in scalars.items():
                    if value is not None:
                        self._writer.add_scalar(tag, value, env_steps)
                self._writer.flush()
            except OSError as error:  # The training is worth more than its charts.
                self._writer = None
                click.echo(f"Warning: no more is written to {self._directory}: {error.strerror}", err=True)


def _summary_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise Mistake(f"--tensorboard needs TensorBoard ({error}); get it with: pip install tensorboard") from None
    return SummaryWriter
