"""Pickles that release 0.1 wrote look for `tb.Version` here."""

from tensorbroker.client.weights.subscriber import Version

__all__ = ["Version"]
