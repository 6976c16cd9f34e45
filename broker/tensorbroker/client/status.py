"""What a client knows of its broker."""

import time
from collections.abc import Callable

from tensorbroker._errors import Error
from tensorbroker.client.condition import Condition
from tensorbroker.client.options import Options
from tensorbroker.protocol import Heartbeat
from tensorbroker.wire import Limits


class Status(Heartbeat):
    """The broker's welcome, and whether it still answers. Only the I/O thread changes it, and any may read it."""

    def __init__(self, options: Options, obstacle: Callable[[], str | None]) -> None:
        super().__init__(options.timeout, time.monotonic())
        self.url, self._obstacle = options.address.url(), obstacle
        self.epoch: str | None = None  # This names the run of the broker that last welcomed the client.
        self.limits = Limits()
        self.online = False
        self.relayed = False
        self.is_outside = False  # The client's keys do not cover its namespace.
        self.refusal: Error | None = None  # This is why the broker will not have the client.
        self.stopped: Error | None = None  # This is why the I/O thread has ended.
        self.changed = Condition()  # It is notified of a welcome, a refusal and the stop.

    def describe_silence(self) -> str:
        now, obstacle = time.monotonic(), self._obstacle()
        silence = max(self.silence(now), self.lag(now))
        digits = 1 if silence < 0.95 else 0
        return f"the broker at {self.url} has not answered for {silence:.{digits}f} s" + (
            f": {obstacle}" if obstacle else ""
        )
