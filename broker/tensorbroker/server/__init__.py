"""The broker process: one loop that owns the sockets and the core, and an HTTP thread beside it.

The loop's thread owns all the state in this package, except that of `auth.py`.
"""
