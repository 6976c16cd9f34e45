"""A broker's options, from flags or from the arguments of `tb.serve`."""

import contextlib
import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from tensorbroker._errors import Invalid, quote
from tensorbroker.protocol.address import DEFAULT, Address
from tensorbroker.protocol.settings import integer
from tensorbroker.wire.limits import Limits

DEFAULT_HTTP = "127.0.0.1:5557"

_QUANTITY = re.compile(r"([0-9][0-9_]*(?:\.[0-9]*)?(?:e[0-9]{1,2})?|\.[0-9]+)\s*([a-z]*)")
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in {"": 1000, "b": 1000, "i": 1024, "ib": 1024}.items()
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600}


@dataclasses.dataclass(frozen=True)
class Config:
    bind: Address
    pub: Address
    http: Address
    max_memory: int
    lease: float  # seconds of silence after which a client counts as lost
    limits: Limits


def configure(
    *,
    bind: str = DEFAULT,
    pub: str | None = None,
    http: str = DEFAULT_HTTP,
    max_memory: int | str | None = None,
    lease: float | str = 30.0,
    insecure: bool = False,
) -> Config:
    router = Address.parse(bind)
    config = Config(
        bind=router,
        pub=Address(router.host, 0) if pub is None else Address.parse(pub),
        http=Address.parse(http, "http"),
        max_memory=available_memory() * 3 // 4 if max_memory is None else parse_size("max_memory", max_memory),
        lease=_quantity("lease", lease, _SECONDS, "30s"),
        limits=Limits(),
    )
    for option in "bind", "pub", "http":
        address: Address = getattr(config, option)
        if not (address.is_loopback or insecure):
            raise Invalid(
                f"--{option} {address.host} is open to other hosts, and anyone who reaches it could read and change "
                "the data; pass --insecure to allow that"
            )
    return config


def parse_size(name: str, given: int | str) -> int:
    return integer(name, round(_quantity(name, given, _BYTES, "8GB or 512MiB")))


def _quantity(name: str, given: Any, units: Mapping[str, float], example: str) -> float:
    found = _QUANTITY.fullmatch(str(given).strip().lower())
    amount = float(found[1].replace("_", "")) * units.get(found[2], 0) if found else 0
    if not 0 < amount < 1 << 62:
        raise Invalid(f"{name} must be a positive amount such as {example}, not {quote(given)}")
    return amount


def available_memory() -> int:
    """The machine's memory, or the container's if that is less."""
    sizes = [psutil.virtual_memory().total]
    for path in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(Path(path).read_text()))
    return min(sizes)
