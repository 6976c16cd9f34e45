"""The private parts of `tensorbroker.torchrl`."""
