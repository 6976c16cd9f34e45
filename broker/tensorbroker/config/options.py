"""A broker's options, checked. `config/sources.py` gathers them from flags, variables and a file."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import psutil

from tensorbroker._errors import Invalid, quote
from tensorbroker.config.parsing import parse_path, parse_seconds, parse_size, read_text, suggestion
from tensorbroker.journal.writer import Fsync
from tensorbroker.net.address import DEFAULT, Address
from tensorbroker.protocol.settings import Settings
from tensorbroker.wire.limits import DEEPEST, Limits

DEFAULT_HTTP = "127.0.0.1:5557"

_TOKEN = re.compile(r"[!-~]{1,1024}")
_LEAST = {"header_bytes": 4096, "name_length": 128, "parked_requests": 128}


class Declared(NamedTuple):
    """A table or a queue that the broker creates as it starts."""

    namespace: str
    kind: str
    name: str
    settings: Settings


@dataclasses.dataclass(frozen=True)
class Config:
    bind: Address
    pub: Address
    http: Address
    max_memory: int
    lease: float  # seconds of silence after which a client counts as lost
    limits: Limits
    data_dir: Path | None
    fsync: Fsync
    salvage: bool
    keys: Path | None
    http_token: str | None = dataclasses.field(default=None, repr=False)
    upstream: Address | None = None  # makes this a relay
    upstream_key: Path | None = None
    declared: tuple[Declared, ...] = ()


def configure(
    *,
    bind: str = DEFAULT,
    pub: str | None = None,
    http: str = DEFAULT_HTTP,
    http_token: str | None = None,
    http_token_file: str | Path | None = None,
    max_memory: int | str | None = None,
    lease: float | str = 30.0,
    limits: Mapping[str, int | str] | None = None,
    data_dir: str | Path | None = None,
    fsync: Fsync = "never",
    salvage: bool = False,
    keys: str | Path | None = None,
    insecure: bool = False,
    upstream: str | None = None,
    upstream_key: str | Path | None = None,
    declared: Sequence[Declared] = (),
) -> Config:
    if fsync not in get_args(Fsync):
        raise Invalid(f"fsync must be one of {', '.join(get_args(Fsync))}, not {quote(fsync)}")
    for name, flag in ("insecure", insecure), ("salvage", salvage):
        if not isinstance(flag, bool):  # "false" would be true
            raise Invalid(f"{name} must be true or false, not {quote(flag)}")
    if data_dir is None and (salvage or fsync != "never"):
        raise Invalid(f"--{'salvage' if salvage else 'fsync'} needs --data-dir")
    if upstream is None and upstream_key is not None:
        raise Invalid("--upstream-key needs --upstream")
    if upstream is not None and upstream_key is None:
        upstream_key = os.environ.get("TENSORBROKER_KEY") or None
    router = _address("bind", bind)
    config = Config(
        bind=router,
        pub=Address(router.host, 0) if pub is None else _address("pub", pub),
        http=_address("http", http, "http"),
        max_memory=available_memory() * 3 // 4 if max_memory is None else parse_size("max_memory", max_memory),
        lease=parse_seconds("lease", lease),
        limits=_limits({} if limits is None else limits),
        data_dir=_path("data_dir", data_dir),
        fsync=fsync,
        salvage=salvage,
        keys=_path("keys", keys),
        http_token=_token(http_token, _path("http_token_file", http_token_file)),
        upstream=None if upstream is None else _address("upstream", upstream),
        upstream_key=_path("upstream_key", upstream_key),
        declared=tuple(declared),
    )
    if not insecure:
        _require_private(config)
    elif config.keys and config.http.is_loopback:
        raise Invalid("--keys and --insecure exclude each other, except to open --http to other hosts without a token")
    for namespace, kind, name, _ in config.declared:
        if max(len(namespace), len(name)) > config.limits.name_length:
            raise Invalid(f"the name or the namespace of {kind} {quote(name)} is longer than the name_length limit")
    if config.upstream:
        _require_relay(config, config.upstream)
    return config


def _token(token: str | None, path: Path | None) -> str | None:
    """An error never quotes it."""
    if path is not None:
        if token is not None:
            raise Invalid("http_token and http_token_file exclude each other")
        token = read_text(path, "token file")
    if token is not None and not (isinstance(token, str) and _TOKEN.fullmatch(token := token.strip())):
        raise Invalid(f"{path or 'http_token'} must hold one word of 1 to 1,024 printable ASCII characters")
    return token


def _require_relay(config: Config, upstream: Address) -> None:
    if config.data_dir is not None:
        raise Invalid("--upstream and --data-dir exclude each other: a relay keeps nothing, so give it to the broker")
    if config.declared:
        raise Invalid("a relay (--upstream) holds no tables or queues: declare them in its broker's configuration")
    if upstream.port == 0:
        raise Invalid(f"--upstream {upstream.url()} needs the port of the broker")
    if upstream.reachable() == config.bind.reachable():
        raise Invalid(f"--upstream {upstream.url()} is this relay's own address; give it another --bind")


def _require_private(config: Config) -> None:
    for option, address in ("bind", config.bind), ("pub", config.pub):
        if not (address.is_loopback or config.keys):
            raise Invalid(
                f"--{option} {address.host} is open to other hosts, and anyone who reaches it could read and change "
                "the data; pass --keys DIR, or --insecure to allow that"
            )
    if not (config.http.is_loopback or config.http_token):
        raise Invalid(
            f"--http {config.http.host} is open to other hosts, and keys do not cover it; it stays on loopback unless "
            "it has a token (--http-token-file FILE or $TENSORBROKER_HTTP_TOKEN), or you pass --insecure"
        )


def _limits(given: Mapping[str, int | str]) -> Limits:
    names = [field.name for field in dataclasses.fields(Limits)]
    if not isinstance(given, Mapping):
        raise Invalid(f"limits must map names to amounts, like {{'value_bytes': '1GB'}}, not {quote(given)}")
    for name in given:
        if name not in names:
            raise Invalid(
                f"there is no limit {quote(name)}; the limits are {', '.join(names)}{suggestion(name, names)}"
            )
    limits = Limits(**{name: parse_size(name, amount) for name, amount in given.items()})
    if limits.tree_depth > DEEPEST:
        raise Invalid(f"tree_depth can be {DEEPEST} at most, not {limits.tree_depth:,}")
    for name, least in _LEAST.items():
        if getattr(limits, name) < least:
            raise Invalid(f"{name} must be at least {least:,}, which a client needs for its own messages")
    return limits


def _address(name: str, given: str, scheme: str = "tcp") -> Address:
    try:
        return Address.parse(given, scheme)
    except Invalid as error:
        raise Invalid(f"{name}: {error}") from None


def _path(name: str, given: str | Path | None) -> Path | None:
    return None if given is None else parse_path(name, given)


def available_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or what a container, a batch job or a service is held to if that is less."""
    sizes, groups = [psutil.virtual_memory().total], {Path()}
    with contextlib.suppress(OSError):
        for own in re.findall(r"^\d+:(?:memory)?:/(.*)$", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
            groups |= {Path(own), *Path(own).parents}
    for group in groups:
        for path in group / "memory.max", "memory" / group / "memory.limit_in_bytes":
            with contextlib.suppress(OSError, ValueError):
                sizes.append(int((root / "sys/fs/cgroup" / path).read_text()))
    return min(sizes)
