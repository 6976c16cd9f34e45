"""The values of `--env-arg`. They travel and are saved as the text that was typed, and are never run as code."""

import ast
import contextlib
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from tensorbroker_workers.errors import Mistake

_WORDS: dict[str, Any] = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "nan": math.nan}


def split(flags: Iterable[str]) -> dict[str, str]:
    """The text for each name, once it is known to parse. The last of a repeated name wins."""
    texts = {}
    for flag in flags:
        name, equals, text = flag.partition("=")
        if not (equals and name.isidentifier()):
            raise Mistake(f"--env-arg takes NAME=VALUE, where NAME is an argument of the environment, not {flag!r}")
        texts[name] = text
    parse(texts)
    return texts


def parse(texts: Mapping[str, str]) -> dict[str, Any]:
    return {name: _value(name, text) for name, text in texts.items()}


def same(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Spelling does not count. Equal texts are enough, since NaN does not equal itself."""
    return first == second or parse(first) == parse(second)


def _value(name: str, text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for number in int, float:
        with contextlib.suppress(ValueError):
            return number(text)
    if not text.startswith(tuple("[({'\"")):
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # Python's parser warns of backslashes, as in Windows paths.
            return ast.literal_eval(_BareWords().visit(ast.parse(text, mode="eval")))
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise Mistake(
            f"--env-arg {name}: {text} is not a list, tuple, dict or quoted string of plain values; "
            "put quotes, which the shell must pass on, around whatever is meant as text"
        ) from None


class _BareWords(ast.NodeTransformer):
    """Reads JSON's true, false and null, and takes any other word for a string, since a shell strips quotes."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS.get(node.id.lower(), node.id))
