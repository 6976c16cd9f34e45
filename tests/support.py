"""Helpers that tests share."""

import time


def until(condition, timeout=30):
    """Waits for a condition to become true, and returns its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value
