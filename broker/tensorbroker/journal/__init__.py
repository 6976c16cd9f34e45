"""What is on disk: a log for each resource, of checksummed records. docs/durability.md gives the format.

Nothing is acknowledged before its `write()` has returned, and no reply shows a change that a crash could undo.
The loop's thread owns the logs and decides what to write. The thread of `writer.py` owns the open files, and writes.
"""
