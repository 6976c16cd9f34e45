"""Which part of the stats someone asks for."""

import urllib.parse
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tensorbroker._errors import Error, Invalid, quote

_LONGEST_PAGE = 1000

StatsCallback = Callable[[dict[str, Any] | Error, float], None]
"""Is given the stats, or the error that prevented them, and the time."""


class Query(NamedTuple):
    namespace: str | None = None
    offset: int = 0
    limit: int = 100

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Query":
        query = cls(**{name: fields[name] for name in cls._fields if fields.get(name) is not None})
        if not isinstance(query.namespace, str | None):
            raise Invalid(f"namespace must be a string, not {quote(query.namespace)}")
        for name, value, most in ("offset", query.offset, 10**9), ("limit", query.limit, _LONGEST_PAGE):
            if type(value) is not int or not 0 <= value <= most:
                raise Invalid(f"{name} must be an integer from 0 to {most:,}, not {quote(value)}")
        return query

    @classmethod
    def parse(cls, text: str) -> "Query":
        """Reads the query string of a URL."""
        fields: dict[str, Any] = {}
        for name, value in urllib.parse.parse_qsl(text):
            if name not in cls._fields:
                raise Invalid(f"there is no parameter {quote(name)}; the parameters are {', '.join(cls._fields)}")
            fields[name] = int(value) if name != "namespace" and value.isdecimal() and len(value) < 20 else value
        return cls.of(fields)

    def paging(self, clients: int, departed: int) -> dict[str, int]:
        return {"offset": self.offset, "limit": self.limit, "clients": clients, "departed": departed}

    @property
    def page(self) -> slice:
        return slice(self.offset, self.offset + self.limit)
