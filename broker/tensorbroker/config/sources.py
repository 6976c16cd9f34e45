"""All that `serve` is told: flags, over TENSORBROKER_* variables, over a TOML file."""

import dataclasses
import os
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from tensorbroker._errors import Invalid, quote
from tensorbroker.config import LOG_FORMATS, LOG_LEVELS
from tensorbroker.config import file as config_file
from tensorbroker.config.options import Config, configure
from tensorbroker.config.parsing import parse_path, suggestion

_PATHS = "http_token_file", "data_dir", "keys", "upstream_key", "pid_file", "log_file"
OPTIONS = (
    *("bind", "pub", "http", "http_token", "max_memory", "lease", "limits", "fsync", "insecure", "upstream"),
    *("log_format", "log_level", *_PATHS),
)
"""What a file or a variable may set. Salvage is left out: it discards data, so it is asked for each time."""

_PREFIX = "TENSORBROKER_"
_VARIABLES = {_PREFIX + name.upper(): name for name in (*OPTIONS, "config")}
# The clients' variables, and those that Kubernetes makes for each service with a name like ours.
_NOT_OURS = re.compile(_PREFIX + r"(ADDRESS|NAMESPACE|KEY|SHM_DIR|COMPILED|(.*_)?(PORT|SERVICE)(_.*)?)")
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_TOKEN = {"http_token", "http_token_file"}


@dataclasses.dataclass(frozen=True)
class Setup:
    """A broker's configuration, and that of the process around it."""

    config: Config
    pid_file: Path | None
    log_file: Path | None
    log_format: str
    log_level: str
    warnings: list[str]  # to log, once there is a log


def gather(
    flags: Mapping[str, Any], environ: Mapping[str, str], *, defaults: Mapping[str, Any] = {}, daemon: bool = False
) -> Setup:
    """A flag that is None was not given. An error says which variable or file set the option that it is about."""
    options, origins = _merged(flags, environ)
    options = {**defaults, **options}
    try:
        pid_file, log_file = (_path(options, name) for name in ("pid_file", "log_file"))
        if daemon:
            pid_file = pid_file or _default_pid_file(environ)
            log_file = log_file or pid_file.parent / f"{pid_file.stem}.log"
        if pid_file and pid_file == log_file:
            raise Invalid(f"{pid_file} cannot be both the pid_file and the log_file")
        log_format = _choice(options, "log_format", LOG_FORMATS, "text")
        log_level = _choice(options, "log_level", LOG_LEVELS, "info")
        return Setup(configure(**options), pid_file, log_file, log_format, log_level, _misspelt(environ))
    except Invalid as error:
        named = (name for name in origins if re.search(rf"(?<!\w){re.escape(name)}\b", str(error).replace("-", "_")))
        notes = "; ".join(f"{name} is set by {origins[name]}" for name in named)
        raise Invalid(f"{error} ({notes})" if notes else str(error)) from None


def pid_file_of(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Path:
    """The pid file of a daemon that was started with these flags and variables."""
    return _path(_merged(flags, environ)[0], "pid_file") or _default_pid_file(environ)


def parse_limits(pairs: Iterable[str]) -> dict[str, str]:
    return {name.strip(): amount for name, _, amount in (pair.partition("=") for pair in pairs if pair.strip())}


def _merged(flags: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The options, and where each came from that was not a flag."""
    given = {name: value for name, value in flags.items() if value is not None}
    variables = _variables(environ)
    layers = [(variables, f"${_PREFIX}"), (given, "")]
    if (file := given.pop("config", variables.pop("config", None))) is not None:
        path = parse_path("config", file)
        layers.insert(0, (config_file.read(path, OPTIONS, _PATHS), str(path)))

    options: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for layer, source in layers:
        if _TOKEN & layer.keys():  # two ways to give one thing
            options = {name: value for name, value in options.items() if name not in _TOKEN}
        for name, value in layer.items():
            origin = source + name.upper() if layer is variables else source
            if name == "limits" and isinstance(value, Mapping):
                origins |= dict.fromkeys(value, origin)
                value = {**lower, **value} if isinstance(lower := options.get(name), Mapping) else value
            elif name != "declared":
                origins[name] = origin
            options[name] = value
    return options, {name: origin for name, origin in origins.items() if origin}


def _variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """An empty variable is one that is not set, as a Compose file leaves it."""
    found: dict[str, Any] = {name: text for key, name in _VARIABLES.items() if (text := environ.get(key, "").strip())}
    if "insecure" in found:
        found["insecure"] = _TRUTH.get(found["insecure"].lower(), found["insecure"])
    if "limits" in found:
        found["limits"] = parse_limits(found["limits"].split(","))
    return found


def _misspelt(environ: Mapping[str, str]) -> list[str]:
    """Others may use our prefix, so an unknown variable is no error, and is only mentioned if it is nearly ours."""
    warnings = []
    for key in environ:
        if key.startswith(_PREFIX) and key not in _VARIABLES and not _NOT_OURS.fullmatch(key):
            hint = suggestion(key, _VARIABLES, cutoff=0.9)
            warnings += [f"${key} is ignored{hint}"] if hint else []
    return warnings


def _path(options: dict[str, Any], name: str) -> Path | None:
    return parse_path(name, options.pop(name)) if name in options else None


def _choice(options: dict[str, Any], name: str, choices: tuple[str, ...], default: str) -> str:
    given = options.pop(name, default)
    if str(given).lower() not in choices:
        raise Invalid(f"{name} must be one of {', '.join(choices)}, not {quote(given)}")
    return str(given).lower()


def _default_pid_file(environ: Mapping[str, str]) -> Path:
    """It is named for the host, since a cluster's hosts share one home folder."""
    state = environ.get("XDG_STATE_HOME") or (os.name == "nt" and environ.get("LOCALAPPDATA")) or "~/.local/state"
    return parse_path("pid_file", state) / "tensorbroker" / f"{socket.gethostname().partition('.')[0]}.pid"
