"""What runs in the processes of the brokers, the relay, the producers, the consumers and the backups."""

import contextlib
import logging
import math
import multiprocessing
import os
import sys
import threading
import time
import traceback

from tensorbroker.cli import main
from tensorbroker.client.queue import source
from tensorbroker.config.options import configure
from tensorbroker.journal import backup as parts, snapshots
from tensorbroker.relay.server import Relay
from tensorbroker.server.broker import Server
from tests.chaos import items
from tests.chaos.member import CLIENT_PATIENCE, Member
from tests.chaos.reader import Reader, note_leases
from tests.chaos.sabotage import SABOTAGES
from tests.chaos.writer import Writer

_PAUSE = 0.01  # between the steps of one activity, which leaves a small machine time for all of them


def server(options, sabotage, ready):
    _end_with_parent()
    _shrink_files()
    if sabotage:
        SABOTAGES[sabotage]()
    logging.basicConfig(format="broker: %(message)s", level=logging.ERROR)  # torn tails are expected
    (Relay if "upstream" in options else Server)(configure(**options)).run(lambda config: ready.send(True))


def producer(joining, shm, scenario, seed, audits):
    _end_with_parent()
    member = Member(*joining)
    writer = Writer(member, "large" if shm else "small", f"{seed}-{member.number}")
    ration = items.ROWS_PER_AUDIT // scenario.shards  # All of it may go to one shard.
    steps = {
        name: _rationed(step, writer, name, ration, audits) if name in items.TABLES else step
        for name, step in writer.activities.items()
    }
    _repeat(steps, member, scenario)


def consumer(joining, shm, scenario, seed, audits):
    _end_with_parent()
    member = Member(*joining)
    note_leases(member)
    source._HASTY = 10 * _PAUSE  # An iterator then counts as hasty between faults, and ceases to at each.
    reader = Reader(member, prefetching=not shm)
    if scenario.rewinds:
        reader.follow(items.RARE, push=not shm)
        reader.prefetch_samples()
    _repeat(reader.activities, member, scenario)


def backup(*arguments):
    _end_with_parent()
    _shrink_files()
    sys.modules["tensorbroker.cli.backup"]._REPORT_SECONDS = math.inf
    with contextlib.redirect_stdout(None):
        main(["backup", *arguments, "--timeout", str(CLIENT_PATIENCE)])


def _shrink_files():
    """So that files are rolled, rewritten and retired in every round, where kills can meet that."""
    for name, module in sys.modules.items():
        if name.startswith("tensorbroker.journal.") and hasattr(module, "SMALLEST_FILE"):
            module.SMALLEST_FILE = 16 << 10
    parts.CHUNK = snapshots.CHUNK = 4 << 10  # A backup then takes hundreds of parts, with writes between them.


def _rationed(step, writer, table, ration, audits):
    audit = limit = None

    def rationed():
        nonlocal audit, limit
        if audit != audits.value:
            audit, limit = audits.value, writer.counts[table] + ration
        if writer.counts[table] < limit:
            step()

    return rationed


def _repeat(steps, member, scenario):
    def repeat(name, step):
        try:
            while True:
                step()
                time.sleep(_PAUSE * (4 if name == "large" else 1))
        except Exception:
            member.note(member.era, name, "failed", traceback.format_exc())

    for name, step in (steps | {"hear": member.hear} if scenario.rewinds else steps).items():
        threading.Thread(target=repeat, args=(name, step), daemon=True).start()
    threading.Event().wait()


def _end_with_parent():
    def watch():
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
