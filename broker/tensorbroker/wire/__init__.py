"""Trees of tensors to and from a msgpack header and frames. docs/protocol.md is the specification."""
