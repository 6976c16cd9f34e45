"""Fuzzers for the wire decoder, the request handlers and the journal reader. docs/testing.md describes them."""
