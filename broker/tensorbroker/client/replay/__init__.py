"""Replay tables. The handle checks its arguments, and a backend takes them to one broker or to several shards."""

from tensorbroker.client.replay.sample import Sample

__all__ = ["Sample"]  # Pickles that release 0.1 wrote look for it here.
