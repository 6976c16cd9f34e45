"""Every figure that the docs claim, measured against its target: `python -m benchmarks --help`.

One module for each benchmark, whose docstring is its method. `harness/` is what they share. `systems/` holds one
script for each system that is compared; these run in the peers' own environments, so this file imports nothing.
"""
