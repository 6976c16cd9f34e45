"""Who may read the stats over HTTP."""

import hmac
import ipaddress
import socket
import urllib.parse

from tensorbroker.net.address import Address


class Access:
    def __init__(self, address: Address, token: str | None) -> None:
        self._token, self._loopback = token, address.is_loopback
        self._names = {"localhost", address.host.lower(), socket.gethostname().lower()}

    def accepts_token(self, authorization: str) -> bool:
        scheme, _, given = authorization.partition(" ")
        if self._token is None:
            return True
        return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token.encode())

    def accepts_host(self, header: str) -> bool:
        """Guards against DNS rebinding: such a page's browser names the page's own domain, and has no token."""
        if self._token is not None:
            return True
        try:
            host = urllib.parse.urlsplit(f"//{header}").hostname or ""
            if host and (host in self._names or not (self._loopback or "." in host)):
                return True
            ipaddress.ip_address(host)
        except ValueError:
            return False
        return True
