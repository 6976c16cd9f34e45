"""The TOML file: options at the top, then [limits], [quotas], and a section for each table and queue."""

import re
import tomllib
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.config.options import OPTIONS, SETTABLE, Declared
from tensorbroker.config.parsing import parse_count, parse_path, parse_size, read_text, suggestion
from tensorbroker.protocol import settings

_KINDS = "replay", "queue"
_AMOUNTS = {"capacity": parse_count, "min_size": parse_count, "max_bytes": parse_size}
_QUOTES = "text needs quotes, as in \"8GB\", and a Windows path single ones, as in 'C:\\data'"


def read(path: Path) -> dict[str, Any]:
    """The options that a file sets, with its tables and queues as "declared". Paths start at the file's folder."""
    text = read_text(path, "configuration file")
    try:
        found = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} is not valid TOML: {error}; {_advice(text, error)}") from None
    try:
        declared = [one for kind in _KINDS for one in _declarations(kind, found.pop(kind, {}))]
        for name, value in found.items():
            if name not in SETTABLE:
                hint = "; a table is [replay.NAME]" if name in ("table", "tables") else ""
                raise Invalid(f"there is no key {quote(name)}{hint or suggestion(name, [*SETTABLE, *_KINDS])}")
            if name == "quotas" and isinstance(value, dict):
                _require_no_options(value)
            if OPTIONS[name].parse is parse_path:
                if isinstance(value, str) and not value.isprintable():  # In TOML, "C:\new" holds a newline.
                    raise Invalid(f"{name} is {quote(value)}; {_QUOTES}")
                found[name] = parse_path(name, value, path.parent)
    except Invalid as error:
        raise Invalid(f"{path}: {error}") from None
    return {**found, "declared": declared}


def _require_no_options(quotas: dict[str, Any]) -> None:
    """An option that is added at the end of a file would pass for the name of a namespace, and set nothing."""
    for name in filter(SETTABLE.__contains__, quotas):
        raise Invalid(
            f"{name} is the broker's option, and belongs above the first [section]; "
            f'the quota of a namespace of that name is "[{name[0]}]{name[1:]}"'
        )


def _advice(text: str, error: Exception) -> str:
    """Text that was pasted from a page or a chat brings characters that only look like spaces and quotes."""
    if place := re.search(r"line (\d+), column (\d+)", str(error)):
        culprit = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not culprit.isascii():
            return f"there is a {unicodedata.name(culprit, ascii(culprit)).lower()} there: type it again in ASCII"
        if culprit in ("*", "?"):
            return 'a pattern needs quotes, as in "exp-*" = "50GB"'
    return _QUOTES


def _declarations(kind: str, sections: Any) -> Iterator[Declared]:
    form = f"each {kind} needs a section with its name, such as [{kind}.experience]"
    if not isinstance(sections, dict):
        raise Invalid(form)
    for name, given in sections.items():
        namespaces = set()
        for section in given if isinstance(given, list) else [given]:  # A list has a section for each namespace.
            if not isinstance(section, dict):
                raise Invalid(form)
            try:
                declared = _declaration(kind, name, section)
            except Invalid as error:
                raise Invalid(f"{kind} {quote(name)}: {error}") from None
            if declared.namespace in namespaces:
                raise Invalid(f"{kind} {quote(name)} is declared twice in namespace {quote(declared.namespace)}")
            namespaces.add(declared.namespace)
            yield declared


def _declaration(kind: str, name: str, section: dict[str, Any]) -> Declared:
    namespace = settings.text("namespace", section.pop("namespace", "default"))
    known = settings.completed(kind, {}).keys() - {"like", "shard"}
    for setting, value in section.items():
        if setting == "like":
            raise Invalid("like is for clients; a declared table takes its fields from its first insert")
        if setting in SETTABLE:
            raise Invalid(f"{setting} is the broker's option, and belongs above the first [section]")
        if setting not in known:
            raise Invalid(f"there is no setting {quote(setting)}{suggestion(setting, [*known, 'namespace'])}")
        if setting in _AMOUNTS and isinstance(value, str):
            section[setting] = _AMOUNTS[setting](setting, value)
    passed = settings.checked(kind, section)
    if not settings.creates(kind, passed):
        raise Invalid("it needs capacity or max_bytes")
    settings.completed(kind, passed)
    return Declared(namespace, kind, settings.text("its name", name), passed)
