"""The process of a learner or an actor on a node. Its options are a line of JSON on stdin, whose end is its own."""

import json
import os
import sys
import threading
from functools import partial
from pathlib import Path

from tensorbroker_workers import process
from tensorbroker_workers.options import ActorOptions, LearnerOptions


def main() -> None:
    fields = json.loads(sys.stdin.readline())
    threading.Thread(target=_die_with_parent, daemon=True).start()
    if "out" in fields:
        fields |= {"out": Path(fields["out"]), "changes": tuple(fields["changes"])}
        process.as_command(partial(process.learner, LearnerOptions(**fields)))
    else:
        process.as_command(partial(process.actor, ActorOptions(**fields), quiet=True))


def _die_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    main()
