"""Replay tables: a storage of items, a selector over its slots, and a rate limiter between writers and readers."""
