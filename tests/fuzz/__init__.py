"""Fuzzers for the wire decoder, the request handlers, the journal and other files. docs/testing.md describes them."""
