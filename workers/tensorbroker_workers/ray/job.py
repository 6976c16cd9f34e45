"""A learner's or an actor's process on a node. It reads its options as JSON on stdin, and ends when stdin does."""

import json
import os
import sys
from pathlib import Path

from tensorbroker_workers import process
from tensorbroker_workers.options import ActorOptions, LearnerOptions


def main() -> None:
    fields = json.loads(sys.stdin.readline())
    if "out" in fields:
        fields |= {"out": Path(fields["out"]), "changes": tuple(fields["changes"])}
        fields["tensorboard"] = fields["tensorboard"] and Path(fields["tensorboard"])
    options = LearnerOptions(**fields) if "out" in fields else ActorOptions(**fields)
    process.run_as_child(options, lambda: os.read(0, 1))


if __name__ == "__main__":
    main()
