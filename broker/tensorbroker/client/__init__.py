"""The client, in layers that each call only those below.

1. `client` and the handles, a folder for each kind. They hold only names and settings, and may be pickled.
2. The state of each resource in this process, which `registry` keeps: batchers, subscriptions and buffers.
3. `connection`, the one interface to a broker, and `cluster`, which joins the connections to several.
4. `io_thread`, which owns the sockets and the session.
"""
