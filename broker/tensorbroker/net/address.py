"""Addresses as people write them."""

import ipaddress
import re
from typing import NamedTuple

from tensorbroker._errors import Invalid, quote

DEFAULT = "tcp://127.0.0.1:5555"

STOPPED_HERE: set[str] = set()
"""The brokers that this process started and has stopped. Its exit does not wait for them to come back."""

_FORM = re.compile(
    r"(?:(?P<scheme>\w+)://)?(?:\[(?P<v6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.*-]+)):(?P<port>[0-9]{1,5}|\*)/?"
)


class Address(NamedTuple):
    host: str
    port: int  # Port 0 asks for any free one.

    @classmethod
    def parse(cls, text: object, scheme: str = "tcp") -> "Address":
        found = _FORM.fullmatch(text.strip()) if isinstance(text, str) else None
        port = int(found["port"].replace("*", "0")) if found else 0
        if not found or found["scheme"] not in (None, scheme) or port > 65535:
            raise Invalid(f"the address {quote(text)} is not of the form {scheme}://host:port or host:port")
        host = found["v6"] or found["host"]
        return cls({"localhost": "127.0.0.1", "*": "0.0.0.0"}.get(host, host), port)

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return False

    def reachable(self) -> "Address":
        """Where a client on this host finds a socket that is bound here."""
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))

    def url(self, scheme: str = "tcp") -> str:
        return f"{scheme}://[{self.host}]:{self.port}" if self.is_ipv6 else f"{scheme}://{self.host}:{self.port}"
