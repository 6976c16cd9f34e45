"""Replay tables."""

from tensorbroker.client.replay.sample import Sample

__all__ = ["Sample"]  # Pickles that release 0.1 wrote look for it here.
