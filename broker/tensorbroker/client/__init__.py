"""The client: a connection with its I/O thread, and one handle for each kind of thing that a broker holds."""
