"""Part of `make lint`: fails if modules import each other in a circle, even under TYPE_CHECKING or in a function.

Import Linter's own contract compares only siblings, and so misses a cycle through a package's `__init__`.
"""

import graphlib
import sys

import grimp

if __name__ == "__main__":
    graph = grimp.build_graph("tensorbroker", "tensorbroker_workers", cache_dir=None)
    importers = {module: graph.find_modules_that_directly_import(module) for module in graph.modules}
    try:
        graphlib.TopologicalSorter(importers).prepare()
    except graphlib.CycleError as error:
        sys.exit(f"Each of these modules imports the next: {' -> '.join(error.args[1])}")
    print(f"No import cycles among {len(importers)} modules.")
