"""Both ends of the conversation, as state machines with no I/O: what may be asked, and what is owed.

A request has an id that its client never reuses. The broker keeps each reply until the client confirms it, so a
request that is sent again, over a new connection, gets the same reply and is not applied again.
"""
