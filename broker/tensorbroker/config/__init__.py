"""A broker's options, from flags, variables and a file."""

LOG_FORMATS = "text", "json"
LOG_LEVELS = "debug", "info", "warning", "error"
