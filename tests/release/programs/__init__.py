"""These programs run on every version of the package, so they use only the public names of the first release.

Writers and readers make the same values from the same seeds, and a reader compares what it gets with its own copy.
"""
