"""What the broker holds. Given the time and a request, the core returns effects; it does no I/O.

The event loop's thread owns all the state in this package. A resource checks everything before it changes anything,
so a request that raises leaves no trace.
"""
