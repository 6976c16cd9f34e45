"""Merges the sources of `serve`'s options: flags win over TENSORBROKER_* variables, and those over a TOML file."""

import dataclasses
import os
import re
import socket
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tensorbroker._errors import Invalid, quote
from tensorbroker.config import toml_file
from tensorbroker.config.options import SETTABLE, Config, configure
from tensorbroker.config.parsing import parse_path, suggestion

_PREFIX = "TENSORBROKER_"
_VARIABLES = {_PREFIX + name.upper(): name for name in (*SETTABLE, "config")}
# These are the clients' variables, and those that Kubernetes makes for each service with a name like ours.
_NOT_OURS = re.compile(_PREFIX + r"(ADDRESS|NAMESPACE|KEY|SHM_DIR|COMPILED|(.*_)?(PORT|SERVICE)(_.*)?)")
_TRUTH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_TOKEN = {"http_token", "http_token_file"}
_SEVERAL_QUOTAS = re.compile(r"=\s*[0-9._]+\s*[kmgt]i?b[\s,;]", re.IGNORECASE)
_MERGED = "limits", "quotas"  # Each of their entries is looked up by itself.

FLAG = "flag"

Origins = dict[tuple[str, str | None], str]
"""What set each option, or each entry of one: a flag, a variable by its name, or a file by its path."""


class Setup(NamedTuple):
    config: Config
    warnings: list[str]  # The caller logs these, once it has opened the log.
    origins: Origins


def gather(
    flags: Mapping[str, Any], environ: Mapping[str, str], *, defaults: Mapping[str, Any] = {}, daemon: bool = False
) -> Setup:
    """A flag that is None was not given. An error says which variable or file set the option that it is about."""
    options, origins = _merged(flags, environ)
    try:
        config = configure(**{**defaults, **options})
        if daemon:
            pid_file = config.pid_file or _default_pid_file(environ)
            log_file = config.log_file or pid_file.parent / f"{pid_file.stem}.log"
            config = dataclasses.replace(config, pid_file=pid_file, log_file=log_file)
        if config.pid_file and config.pid_file == config.log_file:
            raise Invalid(f"{config.pid_file} cannot be both the pid_file and the log_file")
        return Setup(config, _misspelt(environ), origins)
    except Invalid as error:
        raise Invalid(with_origins(str(error), origins)) from None


def with_origins(message: str, origins: Origins) -> str:
    """Adds to an error the variable or the file that set each option that it names."""
    names = {_called(*key): origin for key, origin in origins.items() if origin != FLAG and key[0] != "declared"}
    text = message.replace("-", "_")
    named = (name for name in names if re.search(rf"(?<!\w){re.escape(name.replace('-', '_'))}(?!\w)", text))
    notes = "; ".join(f"{name} is set by {names[name]}" for name in named)
    return f"{message} ({notes})" if notes else message


def _called(name: str, entry: str | None) -> str:
    return name if entry is None else quote(entry) if name == "quotas" else str(entry)


def pid_file_of(flags: Mapping[str, Any], environ: Mapping[str, str]) -> Path:
    """The pid file of a daemon that was started with these flags and variables."""
    options, _ = _merged(flags, environ)
    return parse_path("pid_file", options["pid_file"]) if "pid_file" in options else _default_pid_file(environ)


def split_limits(pairs: Iterable[str]) -> dict[str, str]:
    return {name.strip(): amount for name, _, amount in (pair.partition("=") for pair in pairs if pair.strip())}


def split_quotas(pairs: Iterable[str]) -> dict[str, str]:
    """A pattern may itself hold an equals sign, as in "lr=3e-4*"."""
    parts = ((pair if "=" in pair else pair + "=").rpartition("=") for pair in pairs if pair.strip())
    quotas = {pattern.strip(): size for pattern, _, size in parts}
    for pattern in filter(_SEVERAL_QUOTAS.search, quotas):
        raise Invalid(
            f"{quote(f'{pattern}={quotas[pattern]}')} is several quotas in one; repeat --quota, or part them with "
            f"commas in ${_PREFIX}QUOTAS. If it is one pattern, write its equals sign as [=]"
        )
    return quotas


def _merged(flags: Mapping[str, Any], environ: Mapping[str, str]) -> tuple[dict[str, Any], Origins]:
    given = {name: value for name, value in flags.items() if value is not None}
    variables = _variables(environ)
    layers = [(variables, f"${_PREFIX}"), (given, FLAG)]
    if (file := given.pop("config", variables.pop("config", None))) is not None:
        path = parse_path("config", file)
        layers.insert(0, (toml_file.read(path), str(path)))

    options: dict[str, Any] = {}
    origins: Origins = {}
    for layer, source in layers:
        if _TOKEN & layer.keys():  # A token in either form replaces a lower layer's token in both.
            options = {name: value for name, value in options.items() if name not in _TOKEN}
            origins = {key: origin for key, origin in origins.items() if key[0] not in _TOKEN}
        for name, value in layer.items():
            origin = source + name.upper() if layer is variables else source
            if name in _MERGED and isinstance(value, Mapping):
                origins |= {(name, entry): origin for entry in value}
                if isinstance(options.get(name), Mapping):
                    value = {**options[name], **value}
            if name != "limits" or not isinstance(value, Mapping):
                origins[name, None] = origin
            options[name] = value
    return options, origins


def _variables(environ: Mapping[str, str]) -> dict[str, Any]:
    """An empty variable counts as unset, because a Compose file leaves an unset one empty."""
    found: dict[str, Any] = {name: text for key, name in _VARIABLES.items() if (text := environ.get(key, "").strip())}
    if "insecure" in found:
        found["insecure"] = _TRUTH.get(found["insecure"].lower(), found["insecure"])
    if "limits" in found:
        found["limits"] = split_limits(found["limits"].split(","))
    if "quotas" in found:
        found["quotas"] = split_quotas(found["quotas"].split(","))
    return found


def _misspelt(environ: Mapping[str, str]) -> list[str]:
    """Others may use our prefix, so an unknown variable is no error, and is only mentioned if it is nearly ours."""
    warnings = []
    for key in environ:
        unknown = key.startswith(_PREFIX) and key not in _VARIABLES and not _NOT_OURS.fullmatch(key)
        if unknown and (hint := suggestion(key, _VARIABLES, cutoff=0.9)):
            warnings.append(f"${key} is ignored{hint}")
    return warnings


def _default_pid_file(environ: Mapping[str, str]) -> Path:
    """The file is named for the host, since a cluster's hosts share one home folder."""
    state = environ.get("XDG_STATE_HOME") or (os.name == "nt" and environ.get("LOCALAPPDATA")) or "~/.local/state"
    return parse_path("pid_file", state) / "tensorbroker" / f"{socket.gethostname().partition('.')[0]}.pid"
