"""The learner's second thread, for what must go on while the first one waits for experience or evaluates."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import tensorbroker as tb
from tensorbroker_workers.coordination import Coordinator, Plan, Tally

TICK_SECONDS = 0.5


@contextlib.contextmanager
def watching(
    coordinator: Coordinator, plan: Plan, tally: Tally, show: Callable[[], None], deadline: float
) -> Iterator[None]:
    """Keeps the plan posted, the tally fresh and the progress shown, and ends the run at monotonic `deadline`."""
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(TICK_SECONDS):
            with contextlib.suppress(tb.Error):  # the learner meets the same trouble, and reports it
                tally.update(coordinator.totals())
                if time.monotonic() >= deadline:
                    coordinator.close()
                elif not stop.is_set():
                    coordinator.post_plan(plan)
            if not stop.is_set():
                show()

    thread = threading.Thread(target=watch, name="watcher", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join(timeout=1)  # it may be waiting for a broker that is gone
        show()
