"""Reads options' values and small text files, as people type and save them. An error names the option."""

import dataclasses
import difflib
import functools
import io
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import DEEPEST, Limits
from tensorbroker.net.address import Address

_QUANTITY = re.compile(r"([0-9][0-9_]*(?:\.[0-9]*)?(?:e\+?[0-9]{1,2})?|\.[0-9]+)\s*([a-z]*)")
_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_TIME_UNITS = {0.001: "ms", 1: "s sec secs second seconds", 60: "m min mins minute minutes", 3600: "h hour hours"}
_SECONDS = {"": 1} | {word: seconds for seconds, words in _TIME_UNITS.items() for word in words.split()}
_TOKEN = re.compile(r"[!-~]{1,1024}")
_LEAST_LIMITS = {"header_bytes": 4096, "name_length": 128, "parked_requests": 128}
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


def parse_address(name: str, given: object, scheme: str = "tcp") -> Address:
    try:
        return Address.parse(given, scheme)
    except Invalid as error:
        raise Invalid(f"{name}: {error}") from None


parse_http = functools.partial(parse_address, scheme="http")


def parse_bool(name: str, given: object) -> bool:
    if not isinstance(given, bool):  # The text "false" would count as true.
        raise Invalid(f"{name} must be true or false, not {quote(given)}")
    return given


def parse_token(name: str, given: object) -> str:
    """The error never quotes the token, which is a secret."""
    if not (isinstance(given, str) and _TOKEN.fullmatch(given.strip())):
        raise Invalid(f"{name} must hold one word of 1 to 1,024 printable ASCII characters")
    return given.strip()


@dataclasses.dataclass(frozen=True)
class Choice:
    """Parses one of a few words."""

    words: tuple[str, ...]
    any_case: bool = True

    def __call__(self, name: str, given: object) -> str:
        word = str(given).lower() if self.any_case else str(given)
        if word not in self.words:
            raise Invalid(f"{name} must be one of {', '.join(self.words)}, not {quote(given)}")
        return word


def parse_limits(_: str, given: object) -> Limits:
    names = [field.name for field in dataclasses.fields(Limits)]
    if not isinstance(given, Mapping):
        raise Invalid(f"limits must map names to amounts, like {{'value_bytes': '1GB'}}, not {quote(given)}")
    for name in given:
        if name not in names:
            raise Invalid(
                f"there is no limit {quote(name)}; the limits are {', '.join(names)}{suggestion(name, names)}"
            )
    limits = Limits(**{name: parse_size(name, amount) for name, amount in given.items()})
    if limits.tree_depth > DEEPEST:
        raise Invalid(f"tree_depth can be {DEEPEST} at most, not {limits.tree_depth:,}")
    for name, least in _LEAST_LIMITS.items():
        if getattr(limits, name) < least:
            raise Invalid(f"{name} must be at least {least:,}, which a client needs for its own messages")
    return limits


def parse_quotas(_: str, given: object) -> dict[str, int]:
    if not isinstance(given, Mapping):
        raise Invalid(f"quotas must map patterns to sizes, like {{'exp-*': '50GB'}}, not {quote(given)}")
    for pattern, size in given.items():
        if not (isinstance(pattern, str) and pattern and size != ""):
            raise Invalid(f"quotas need a pattern and a size, as in 'exp-*=50GB', not {quote(f'{pattern}={size}')}")
        if isinstance(size, Mapping):  # In TOML, a bare key with a dot makes a table.
            raise Invalid(f'quotas have a table under {quote(pattern)}; put a pattern in quotes: "exp.*" = "50GB"')
    return {pattern: parse_size(f"the quota {quote(pattern)}", size) for pattern, size in given.items()}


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
