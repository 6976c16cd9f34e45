"""Shared segments, and the pools that recycle them.

The broker creates every segment, and clients only map them. At either end a loan is a root array: it ends when
the last view of that array dies, and its finalizer does nothing but post to a queue.
"""
