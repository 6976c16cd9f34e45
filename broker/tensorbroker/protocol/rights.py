"""What a key allows. A client has only the rights that every key on its way gives: its own, and each relay's."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from tensorbroker._errors import Invalid, Unauthorized, quote
from tensorbroker.wire import Header, header

EVERY_NAMESPACE = ("*",)

_MOST_PATTERNS, _LONGEST_TEXT, _MOST_RELAYS = 32, 256, 8  # These bound the loop's time in compiling patterns.


class Key(NamedTuple):
    """One entry of an allow list."""

    name: str
    namespaces: tuple[str, ...] = EVERY_NAMESPACE  # These are patterns.
    read_only: bool = False
    public: str = ""  # A relay does not pass this on.

    @classmethod
    def checked(cls, name: str, namespaces: object, read_only: object, public: str = "") -> "Key":
        if not (isinstance(namespaces, list | tuple) and 1 <= len(namespaces) <= _MOST_PATTERNS):
            raise Invalid(f"a key's namespaces are a list of 1 to {_MOST_PATTERNS} patterns, not {quote(namespaces)}")
        for text in name, *namespaces:
            if not (type(text) is str and 1 <= len(text) <= _LONGEST_TEXT):
                raise Invalid(f"a key's name or pattern is 1 to {_LONGEST_TEXT} characters, not {quote(text)}")
            header.dumps(text)  # It raises unless the text is valid Unicode.
        if type(read_only) is not bool:
            raise Invalid(f"a key's read_only is true or false, not {quote(read_only)}")
        return cls(name, tuple(namespaces), read_only, public)

    @property
    def sees_all(self) -> bool:
        return "*" in self.namespaces

    @property
    def is_scoped(self) -> bool:
        return self.read_only or not self.sees_all

    def may_see(self, namespace: str) -> bool:
        return self.sees_all or any(fnmatchcase(namespace, pattern) for pattern in self.namespaces)

    def describe_namespaces(self) -> str:
        return f"the namespaces that match {' or '.join(map(quote, self.namespaces))}"


class Rights(NamedTuple):
    """The keys on a client's way, the nearest first. With none, everything is allowed."""

    keys: tuple[Key, ...] = ()

    @classmethod
    def of(cls, key: Key | None, hello: Header) -> "Rights":
        """Relays list their clients' keys in the hello. A false entry can only take rights away, so none is proved."""
        listed = [] if hello.get("keys") is None else hello["keys"]
        if type(listed) is not list or len(listed) > _MOST_RELAYS:
            raise Invalid(f"the field 'keys' must list up to {_MOST_RELAYS} keys, not {quote(listed)}")
        return cls((*([key] if key else []), *map(_relayed_key, listed)))

    def as_listed(self) -> list[Sequence[object]]:
        """The field `keys` of a hello that a relay passes on."""
        return [(key.name, key.namespaces, key.read_only) for key in self.keys]

    @property
    def name(self) -> str | None:
        return "/".join(key.name for key in self.keys) or None

    @property
    def is_scoped(self) -> bool:
        return any(key.is_scoped for key in self.keys)

    @property
    def sight(self) -> "Rights":
        """Only the keys that hide some namespaces. Clients for whom this is equal may be shown the same."""
        return Rights(tuple(key for key in self.keys if not key.sees_all))

    def may_see(self, namespace: str) -> bool:
        return all(key.may_see(namespace) for key in self.keys)

    def may_write(self, namespace: str) -> bool:
        return self.may_see(namespace) and not any(key.read_only for key in self.keys)

    def require_sight(self, namespace: str | None) -> None:
        """Raises unless every key covers this namespace, or with None all namespaces."""
        for key in self.keys:
            if not (key.sees_all if namespace is None else key.may_see(namespace)):
                wanted = "the whole broker" if namespace is None else f"namespace {quote(namespace)}"
                raise Unauthorized(f"key {quote(key.name)} is only for {key.describe_namespaces()}, not for {wanted}")

    def refusal(self, action: str) -> Unauthorized:
        """The error for an action that a read-only key among these may not take."""
        name = next(key.name for key in self.keys if key.read_only)
        return Unauthorized(f"key {quote(name)} is read-only, so it cannot {action}")


def _relayed_key(entry: object) -> Key:
    match entry:
        case [str(name), namespaces, read_only]:
            return Key.checked(name, namespaces, read_only)
    raise Invalid(f"an entry of the field 'keys' must be [name, namespaces, read_only], not {quote(entry)}")
