"""The broker process: one loop that owns the sockets and the core, and an HTTP thread beside it."""
