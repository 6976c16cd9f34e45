"""Reference agents that learn through a broker."""
