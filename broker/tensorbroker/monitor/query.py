"""Which part of the stats, or of their history, someone asks for."""

import math
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tensorbroker._errors import Error, Invalid, quote

_LONGEST_PAGE = 1000
_LONGEST_SEARCH = 200

SORTS = (
    *("name", "namespace", "host", "pid", "key", "transport", "items_in_rate", "items_out_rate", "traffic", "waiting"),
    *("weights", "silent_seconds", "reason", "items_in", "items_out", "connected_seconds", "seconds_ago"),
)

StatsCallback = Callable[[dict[str, Any] | Error, float], None]
"""Is given the stats, or the error that prevented them, and the time."""


class Query(NamedTuple):
    namespace: str | None = None
    offset: int = 0
    limit: int = 100
    search: str = ""
    sort: str = ""  # It is one of `SORTS`, with a minus before it for the greatest first.

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Query":
        """Reads the fields of a request. Only HTTP searches and sorts."""
        query = cls(**{name: fields[name] for name in ("namespace", "offset", "limit") if fields.get(name) is not None})
        if not isinstance(query.namespace, str | None):
            raise Invalid(f"namespace must be a string, not {quote(query.namespace)}")
        for name, value, most in ("offset", query.offset, 10**9), ("limit", query.limit, _LONGEST_PAGE):
            if type(value) is not int or not 0 <= value <= most:
                raise Invalid(f"{name} must be an integer from 0 to {most:,}, not {quote(value)}")
        return query

    @classmethod
    def parse(cls, text: str) -> "Query":
        """Reads the query string of a URL."""
        fields = _parameters(text, ("namespace", "offset", "limit", "search", "sort"))
        search, sort = fields.pop("search", ""), fields.pop("sort", "")
        if len(search) > _LONGEST_SEARCH:
            raise Invalid(f"search must have at most {_LONGEST_SEARCH} characters, not {len(search):,}")
        if sort and sort.removeprefix("-") not in SORTS:
            raise Invalid(f"sort must be one of {', '.join(SORTS)}, perhaps after a minus, not {quote(sort)}")
        numbers = {
            name: int(value) for name, value in fields.items() if name != "namespace" and _is_whole_number(value)
        }
        return cls.of(fields | numbers)._replace(search=search, sort=sort)

    def paging(self, clients: int, departed: int) -> dict[str, int]:
        return {"offset": self.offset, "limit": self.limit, "clients": clients, "departed": departed}

    @property
    def page(self) -> slice:
        return slice(self.offset, self.offset + self.limit)


class HistoryQuery(NamedTuple):
    namespace: str | None
    since: float

    @classmethod
    def parse(cls, text: str) -> "HistoryQuery":
        fields = _parameters(text, cls._fields)
        try:
            since = float(fields.get("since", 0))
        except ValueError:
            since = math.nan
        if not math.isfinite(since):
            raise Invalid(f"since must be a time in seconds since 1970, not {quote(fields['since'])}")
        return cls(fields.get("namespace"), since)


def _parameters(text: str, known: Sequence[str]) -> dict[str, str]:
    fields = dict(urllib.parse.parse_qsl(text))
    for name in fields:
        if name not in known:
            raise Invalid(f"there is no parameter {quote(name)}; the parameters are {', '.join(known)}")
    return fields


def _is_whole_number(text: str) -> bool:
    return text.isdecimal() and len(text) < 20
