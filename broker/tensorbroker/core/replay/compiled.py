"""The `fast` extra: kernels for the sum tree and the gathers, used wherever Numba is installed.

They are compiled, or read from Numba's cache, before the broker serves: compiling on any thread would take the
GIL from the loop. Setting $TENSORBROKER_COMPILED to 0 leaves them out.
"""

import importlib
import importlib.util
import os
from typing import Any

from tensorbroker._errors import log, quote

kernels: Any = None
"""The module `kernels`, once it is loaded."""


def load() -> None:
    global kernels
    if os.environ.get("TENSORBROKER_COMPILED") != "0" and importlib.util.find_spec("numba"):
        try:
            kernels = importlib.import_module("tensorbroker.core.replay.kernels")
        except Exception as error:  # Numba may be too old for this NumPy, for example.
            log.warning("Numba is installed but does not work, so sampling runs in NumPy: %s", quote(str(error)))
