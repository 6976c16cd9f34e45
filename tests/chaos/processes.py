"""What runs in the broker's, the producers' and the consumers' processes."""

import logging
import multiprocessing
import os
import sys
import threading
import time
import traceback

import tensorbroker as tb
from tensorbroker.config.options import configure
from tensorbroker.server.broker import Server
from tests.chaos import items
from tests.chaos.history import Diary
from tests.chaos.reader import Reader, note_leases
from tests.chaos.sabotage import SABOTAGES
from tests.chaos.writer import Writer

CLIENT_PATIENCE = 600  # far above any fault, so that every error is a violation

_PAUSE = 0.01  # between the steps of one activity, which leaves a small machine time for all of them


def broker(options, sabotage, ready):
    _end_with_parent()
    _shrink_files()
    if sabotage:
        SABOTAGES[sabotage]()
    logging.basicConfig(format="broker: %(message)s", level=logging.ERROR)  # torn tails are expected
    Server(configure(**options)).run(lambda config: ready.send(True))


def producer(address, shm, folder, number, seed, audits):
    _end_with_parent()
    diary = Diary(folder, number)
    writer = Writer(connect(address, shm), diary, "large" if shm else "small", f"{seed}-{number}")
    steps = {
        name: _rationed(step, writer, name, audits) if name in items.TABLES else step
        for name, step in writer.activities.items()
    }
    _repeat(steps, diary)


def consumer(address, shm, folder, number, seed, audits):
    _end_with_parent()
    diary = Diary(folder, number)
    note_leases(diary)
    _repeat(Reader(connect(address, shm), diary, prefetching=not shm).activities, diary)


def connect(address, shm):
    logging.getLogger("tensorbroker").setLevel(logging.ERROR)  # long waits are expected
    return tb.connect(address, namespace="chaos", shm=shm, timeout=CLIENT_PATIENCE)


def _shrink_files():
    """So that files are rolled, rewritten and retired in every round, where kills can meet that."""
    for name, module in sys.modules.items():
        if name.startswith("tensorbroker.journal.") and hasattr(module, "SMALLEST_FILE"):
            module.SMALLEST_FILE = 16 << 10


def _rationed(step, writer, table, audits):
    audit = limit = None

    def rationed():
        nonlocal audit, limit
        if audit != audits.value:
            audit, limit = audits.value, writer.counts[table] + items.ROWS_PER_AUDIT
        if writer.counts[table] < limit:
            step()

    return rationed


def _repeat(steps, diary):
    def repeat(name, step):
        try:
            while True:
                step()
                time.sleep(_PAUSE * (4 if name == "large" else 1))
        except Exception:
            diary.note(name, "failed", traceback.format_exc())

    for name, step in steps.items():
        threading.Thread(target=repeat, args=(name, step), daemon=True).start()
    threading.Event().wait()


def _end_with_parent():
    def watch():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
