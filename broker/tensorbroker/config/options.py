"""The options of `serve`, each declared once as a field of `Config`, and the rules that hold between them.

The flags, the variables and the keys of the TOML file all follow from those fields. A new option needs only its field,
and a parameter of `tb.serve`. `--help` imports this module, so it imports nothing that is slow to load.
"""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from tensorbroker._errors import Invalid, quote
from tensorbroker._limits import Limits
from tensorbroker.config import parsing
from tensorbroker.config.parsing import Choice, parse_address, parse_bool, parse_path, parse_seconds, parse_size
from tensorbroker.net.address import DEFAULT, Address

if TYPE_CHECKING:
    from tensorbroker.journal.writer import Fsync
    from tensorbroker.protocol.settings import Settings


class Declared(NamedTuple):
    """A table or a queue that the broker creates as it starts."""

    namespace: str
    kind: str
    name: str
    settings: "Settings"


class Option(NamedTuple):
    """How one option is read, and what `--help` says of it."""

    parse: Callable[[str, Any], Any]  # Takes the option's name and what was given, and raises `Invalid`.
    help: str | None = None  # An option with no help has no flag. Its default fills the {}.
    metavar: str | None = None
    default: Any = None


_address = partial(Option, parse_address, metavar="ADDRESS")
_http = partial(Option, parsing.parse_http, metavar="ADDRESS")
_size = partial(Option, parse_size, metavar="SIZE")
_time = partial(Option, parse_seconds, metavar="TIME")
_limits = partial(Option, parsing.parse_limits, metavar="NAME=AMOUNT", default={})
_quotas = partial(Option, parsing.parse_quotas, metavar="PATTERN=SIZE", default={})
_fsync = partial(Option, Choice(("never", "second", "always"), any_case=False), default="never")
_format = partial(Option, Choice(("text", "json")), default="text")
_file = partial(Option, parse_path, metavar="FILE")
_folder = partial(Option, parse_path, metavar="DIR")
_switch = partial(Option, parse_bool, default=False)


@dataclasses.dataclass(frozen=True)
class Config:
    """The checked options of a broker and of the process around it, in the order of `--help`."""

    bind: Annotated[Address, _address("Where clients connect.  [default: {}]", default=DEFAULT)]
    pub: Annotated[Address, _address("Where weights are published.  [default: a free port beside --bind]")]
    http: Annotated[Address, _http("Where the live page and the stats are.  [default: {}]", default="127.0.0.1:5557")]
    http_token: Annotated[str | None, Option(parsing.parse_token)] = dataclasses.field(repr=False)
    http_token_file: Annotated[Path | None, _file("Holds a token that HTTP requests need.")]
    max_memory: Annotated[int, _size("The most data to hold, such as 8GB.  [default: 3/4 of memory]")]
    quotas: Annotated[
        Mapping[str, int], _quotas("The most data for each namespace that matches, such as 'exp-*=50GB'.")
    ]
    lease: Annotated[float, _time("Silence after which a client is lost.  [default: {}]", default="30s")]
    limits: Annotated[Limits, _limits("Change a limit, such as value_bytes=1GB.")]
    data_dir: Annotated[Path | None, _folder("Keep everything here, so that it survives a crash.")]
    fsync: Annotated["Fsync", _fsync("How often the data is forced to disk, against a power loss.  [default: {}]")]
    salvage: Annotated[bool, _switch("Start from all that can be read of a damaged --data-dir.")]
    keys: Annotated[Path | None, _folder("Encrypt, and admit only clients that `keygen` allowed.")]
    insecure: Annotated[bool, _switch("Allow addresses that other hosts can reach, with no keys or token.")]
    upstream: Annotated[Address | None, _address("Be a relay of the broker at this address.")]
    upstream_key: Annotated[Path | None, _file("That broker's client.key.  [default: $TENSORBROKER_KEY]")]
    pid_file: Annotated[Path | None, _file("[default for a daemon: ~/.local/state/tensorbroker/HOST.pid]")]
    log_file: Annotated[Path | None, _file("[default: standard error; a daemon's is beside its pid file]")]
    log_format: Annotated[str, _format("One line for each record.  [default: {}]")]
    log_level: Annotated[str, Option(Choice(("debug", "info", "warning", "error")), "[default: {}]", default="info")]
    declared: tuple[Declared, ...] = ()


OPTIONS: dict[str, Option] = {
    name: hint.__metadata__[0] for name, hint in Config.__annotations__.items() if name != "declared"
}
SETTABLE = [name for name in OPTIONS if name != "salvage"]
"""The options that a file or a variable may set. Salvage discards data, so it must be asked for each time."""


def configure(*, declared: Sequence[Declared] = (), **given: Any) -> Config:
    """Parses the options, fills in the defaults, and refuses a combination that is unsafe or could not work."""
    if given.get("upstream") is not None and given.get("upstream_key") is None:
        given["upstream_key"] = os.environ.get("TENSORBROKER_KEY") or None
    given = {name: option.default for name, option in OPTIONS.items()} | given
    values: dict[str, Any] = {
        name: None if value is None else OPTIONS[name].parse(name, value) for name, value in given.items()
    }
    values["pub"] = values["pub"] or Address(values["bind"].host, 0)
    values["max_memory"] = values["max_memory"] or available_memory() * 3 // 4
    if path := values["http_token_file"]:
        if values["http_token"]:
            raise Invalid("http_token and http_token_file exclude each other")
        values["http_token"] = parsing.parse_token(str(path), parsing.read_text(path, "token file"))
    config = Config(**values, declared=tuple(declared))
    _check(config)
    return config


def _check(config: Config) -> None:
    if config.data_dir is None and (config.salvage or config.fsync != "never"):
        raise Invalid(f"--{'salvage' if config.salvage else 'fsync'} needs --data-dir")
    if config.upstream is None and config.upstream_key is not None:
        raise Invalid("--upstream-key needs --upstream")
    if not config.insecure:
        _require_private(config)
    elif config.keys and config.http.is_loopback:
        raise Invalid("--keys and --insecure exclude each other, except to open --http to other hosts without a token")
    for namespace, kind, name, _ in config.declared:
        if max(len(namespace), len(name)) > config.limits.name_length:
            raise Invalid(f"the name or the namespace of {kind} {quote(name)} is longer than the name_length limit")
    if config.upstream:
        _require_relay(config, config.upstream)


def _require_relay(config: Config, upstream: Address) -> None:
    if config.data_dir is not None:
        raise Invalid("--upstream and --data-dir exclude each other: a relay keeps nothing, so give it to the broker")
    if config.declared:
        raise Invalid("a relay (--upstream) holds no tables or queues: declare them in its broker's configuration")
    if config.quotas:
        raise Invalid("a relay (--upstream) holds no namespaces: give the quotas to its broker")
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


def available_memory(root: Path = Path("/")) -> int:
    """The machine's memory, or what a container, a batch job or a service is held to if that is less."""
    import psutil

    sizes, groups = [psutil.virtual_memory().total], {Path()}
    with contextlib.suppress(OSError):
        for own in re.findall(r"^\d+:(?:memory)?:/(.*)$", (root / "proc/self/cgroup").read_text(), re.MULTILINE):
            groups |= {Path(own), *Path(own).parents}
    for group in groups:
        for path in group / "memory.max", "memory" / group / "memory.limit_in_bytes":
            with contextlib.suppress(OSError, ValueError):
                sizes.append(int((root / "sys/fs/cgroup" / path).read_text()))
    return min(sizes)
