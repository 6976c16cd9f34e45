"""Host names. ZeroMQ resolves one to IPv4 alone unless it is told otherwise, and fails in silence."""

import ipaddress
import math
import socket
import threading

from tensorbroker._errors import quote
from tensorbroker.net.address import Address

_PAUSE = 1.0  # The least seconds from one lookup to the next.


def resolve(address: Address) -> Address:
    """The address with a number for its host, of IPv4 if the name has one. Raises OSError if it has none."""
    try:
        found = socket.getaddrinfo(address.host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "not a valid host name") from None
    return address._replace(host=str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]))


class Resolver:
    """What is known of one host. Each lookup runs on a thread of its own, since it may take many seconds."""

    def __init__(self, address: Address) -> None:
        self.ipv6 = address.is_ipv6
        self.problem: str | None = None
        self._address, self._due = address, math.inf
        try:
            ipaddress.ip_address(address.host)
        except ValueError:
            self._due = -math.inf

    def refresh(self, now: float) -> None:
        if now >= self._due:
            self._due = math.inf
            thread = threading.Thread(target=self._look_up, args=(now,), name="tensorbroker-resolver", daemon=True)
            try:
                thread.start()
            except RuntimeError:  # The process is exiting, or has no thread to spare.
                self._due = now + _PAUSE

    def _look_up(self, began: float) -> None:
        try:
            self.ipv6, self.problem = resolve(self._address).is_ipv6, None
        except OSError as error:
            self.problem = f"the host name {quote(self._address.host)} does not resolve ({error.strerror})"
        self._due = began + _PAUSE
