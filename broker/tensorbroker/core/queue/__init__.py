"""Queues: which items come in, go out and are dropped, and how they are kept meanwhile."""
