"""With this folder on PYTHONPATH, a process proves at its start that it has the intended version of the package.

The processes that it spawns inherit the check. One that has another version exits. Each of the others writes its
`tensorbroker.__file__` to a file that is named for its pid, so that a test can tell that the check took place.
"""

import importlib.util
import os
import sys
from pathlib import Path

import tensorbroker

for package in map(Path, os.environ["INTENDED_PACKAGES"].split(os.pathsep)):
    spec = importlib.util.find_spec(package.name)
    if spec is None or Path(spec.origin).parent != package:
        print(f"this process should have {package}, but has {spec and spec.origin}", file=sys.stderr, flush=True)
        os._exit(1)  # Python would report an exception here and carry on.

Path(os.environ["IMPORT_RECORDS"], str(os.getpid())).write_text(tensorbroker.__file__, "utf-8")
