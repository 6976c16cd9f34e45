"""What a configuration asks this process to be."""

from collections.abc import Callable
from typing import Protocol

from tensorbroker.config.options import Config


class Service(Protocol):
    """Binds when it is made. `run` serves until `stop`, which any thread or a signal handler may call."""

    def run(self, ready: Callable[[Config], None]) -> None: ...

    def stop(self) -> None: ...


def make_service(config: Config) -> Service:
    if config.upstream is not None:
        from tensorbroker.relay.server import Relay

        return Relay(config)
    from tensorbroker.server.broker import Server

    return Server(config)
