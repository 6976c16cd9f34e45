"""These tests hold today's package to the compatibility promises, by running it beside each released version."""
