"""Failures that a user should read as one line, without a traceback."""

import click


class Mistake(click.ClickException):
    """The command can't work as it was given: an unknown environment, a misspelt setting, a missing package."""

    exit_code = 2


class Failure(click.ClickException):
    """The run broke on the way: a process died, the broker went away, the loss is no longer a number."""

    exit_code = 3


def missing(package: str, extra: str) -> Mistake:
    return Mistake(f"{package} is not installed; get it with: pip install 'tensorbroker[{extra}]'")
