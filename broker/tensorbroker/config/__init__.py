"""A broker's options, from flags, variables and a file."""
