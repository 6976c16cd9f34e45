"""Replay tables: a ring of items, a sampler over its slots, and a rate limiter between writers and readers."""
