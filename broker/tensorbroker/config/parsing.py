"""Sizes, durations, paths and text files, as people type and save them."""

import difflib
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorbroker._errors import Invalid, quote

_QUANTITY = re.compile(r"([0-9][0-9_]*(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?|\.[0-9]+)\s*([a-z]*)")
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_SECONDS = {
    word: seconds
    for seconds, words in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hour hours",
    }.items()
    for word in words.split()
} | {"": 1}
_LARGEST_FILE = 16 << 20


def parse_size(name: str, given: object) -> int:
    return round(_quantity(name, given, _BYTES, "8GB or 512MiB", least=1))


def parse_count(name: str, given: object) -> int:
    return round(_quantity(name, given, _COUNTS, "50_000 or 2M", least=1))


def parse_seconds(name: str, given: object) -> float:
    return _quantity(name, given, _SECONDS, "30s", least=1e-9)


def _quantity(name: str, given: object, units: Mapping[str, float], example: str, least: float) -> float:
    found = _QUANTITY.fullmatch(str(given).strip().lower())
    amount = float(found[1].replace("_", "")) * units.get(found[2], 0) if found else 0
    if not least <= amount < 1 << 62:
        raise Invalid(f"{name} must be a positive amount such as {example}, not {quote(given)}")
    return amount


def parse_path(name: str, given: object, base: Path = Path()) -> Path:
    if given == "":
        raise Invalid(f"{name} is empty")
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise Invalid(f"{name} must be a path, not {quote(given)}")
    try:
        return (base / Path(given).expanduser()).absolute()
    except RuntimeError:
        raise Invalid(f"{name}: there is no home folder for {quote(given)}") from None


def read_text(path: Path, what: str) -> str:
    """A small text file, whichever editor or shell saved it."""
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise Invalid(f"{path} is too large to be a {what}")
        encoding = "utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        return io.TextIOWrapper(io.BytesIO(data), encoding).read()
    except OSError as error:
        raise Invalid(f"cannot read the {what} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Invalid(f"the {what} {path} is not UTF-8 text") from None


def suggestion(word: object, known: Iterable[str], cutoff: float = 0.6) -> str:
    """The end of a message about an unknown word: the nearest known one, if any is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(str(word).casefold(), by_folded, n=1, cutoff=cutoff)
    return f"; did you mean {by_folded[nearest[0]]}?" if nearest else ""
