"""Weights, from a publisher to its subscribers."""
