"""tensorbroker."""
