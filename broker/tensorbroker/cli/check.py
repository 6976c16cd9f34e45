"""`tensorbroker serve --check`: the settings in force, and what would stop them. It binds, locks and writes nothing.

So it does not ask whether a port or a folder is in use: it is meant to be run beside the broker that it would replace.
"""

import dataclasses
import functools
import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from pathlib import Path

import click
import psutil

from tensorbroker._errors import Error, Invalid, quote
from tensorbroker.cli.options import escaped
from tensorbroker.config.options import OPTIONS, Config
from tensorbroker.config.sources import FLAG, Setup, with_origins
from tensorbroker.journal import folder
from tensorbroker.net.address import Address
from tensorbroker.net.keys import ClientKey
from tensorbroker.net.resolver import resolve
from tensorbroker.server.auth import Keyring

_WIDEST = 40  # A longer name or value pushes its own row out, and not the others.


def check_setup(setup: Setup) -> None:
    """Prints the settings, and then raises with every problem that it has found."""
    rows = [[escaped(cell) for cell in row] for row in _rows(setup)]
    names, values = (max(len(row[at]) for row in rows if len(row[at]) <= _WIDEST) for at in (0, 1))
    for name, value, source in rows:
        click.echo(f"{name:{names}}  {value:{values}}  {source}")
    for warning in *setup.warnings, *_doubts(setup.config):
        click.echo(escaped(f"Warning: {warning}"), err=True)
    problems = []
    for check in _checks(setup.config):
        try:
            check()
        except Error as error:
            problems.append(with_origins(str(error), setup.origins))
    if problems:
        raise Invalid("\n".join(problems))


def _rows(setup: Setup) -> Iterator[tuple[str, str, str]]:
    config, source = setup.config, functools.partial(_source, setup)
    for name in OPTIONS:
        if name == "limits":
            for limit, amount in dataclasses.asdict(config.limits).items():
                yield f"limits.{limit}", f"{amount:,}", source(name, limit)
        elif name == "quotas" and config.quotas:
            for pattern, size in config.quotas.items():
                yield f"quotas.{quote(pattern)}", f"{size:,} bytes", source(name, pattern)
        else:
            yield name, _shown(name, getattr(config, name)), source(name)
    for namespace, kind, name, settings in config.declared:
        listed = (f"{setting}={value}" for setting, value in {"namespace": namespace, **settings}.items())
        yield f"{kind}.{name}", ", ".join(listed), source("declared")


def _shown(name: str, value: object) -> str:
    if value is None or value == {}:
        return "none"
    if isinstance(value, Address):
        return value.url("http" if name == "http" else "tcp") + (" (a free port)" if value.port == 0 else "")
    if isinstance(value, bool):
        return str(value).lower()
    return {"http_token": "(hidden)", "max_memory": "{:,} bytes", "lease": "{:g} s"}.get(name, "{}").format(value)


def _source(setup: Setup, name: str, entry: str | None = None) -> str:
    origin = setup.origins.get((name, entry))
    if origin is None and name == "http_token" and setup.config.http_token_file:
        origin = str(setup.config.http_token_file)
    if origin is None and name == "upstream_key" and setup.config.upstream_key:
        origin = "$TENSORBROKER_KEY"
    if origin is None or origin == FLAG:
        return origin or "default"
    return f"environment {origin}" if origin.startswith("$") else f"file {origin}"


def _doubts(config: Config) -> Iterator[str]:
    """What is allowed, but is probably not meant."""
    for pattern, size in config.quotas.items():
        if size > config.max_memory:
            yield f"the quota {quote(pattern)} is more than max_memory, and so holds nothing back"
    for name, address in _listeners(config):
        if not _is_ours(address):
            yield f"{name} is {address.host}, which is not the address of any interface of this host"


def _listeners(config: Config) -> list[tuple[str, Address]]:
    return [("bind", config.bind), ("pub", config.pub), ("http", config.http)]


def _is_ours(address: Address) -> bool:
    """A host that does not resolve is reported as a problem, and so needs no doubt."""
    try:
        host = ipaddress.ip_address(resolve(address).host.partition("%")[0])
        found = (each for listed in psutil.net_if_addrs().values() for each in listed)
        ours = {each.address.partition("%")[0] for each in found if each.family in (socket.AF_INET, socket.AF_INET6)}
    except OSError:
        return True
    return host.is_loopback or host.is_unspecified or str(host) in ours


def _checks(config: Config) -> Iterator[Callable[[], object]]:
    yield functools.partial(_require_own_ports, config)
    for name, address in _listeners(config):
        yield functools.partial(_require_host, name, address)
    if config.keys:
        yield Keyring(config.keys).broker
        yield functools.partial(_require_allow_list, Keyring(config.keys))
    if config.upstream_key:
        yield functools.partial(ClientKey.read, config.upstream_key)
    if config.data_dir:
        yield functools.partial(_require_data_folder, config.data_dir)
    for name, path in ("pid_file", config.pid_file), ("log_file", config.log_file):
        if path:
            yield functools.partial(_require_writable, name, path, is_folder=False)
    if len(config.declared) > config.limits.resources:
        yield functools.partial(config.limits.check, "resources", len(config.declared), "declared tables and queues")


def _require_own_ports(config: Config) -> None:
    taken: dict[Address, str] = {}
    for name, address in _listeners(config):
        if address.port and (other := taken.setdefault(address.reachable(), name)) != name:
            raise Invalid(f"{other} and {name} cannot both listen on port {address.port}")


def _require_allow_list(keyring: Keyring) -> None:
    """A broker would start, but shut these clients out."""
    complaints: list[str] = []
    keyring.allowed(complaints.append)
    if complaints:
        raise Invalid("\n".join(f"{complaint}; that key would be refused" for complaint in sorted(complaints)))


def _require_host(name: str, address: Address) -> None:
    try:
        resolve(address)
    except OSError as error:
        raise Invalid(f"{name}: the host name {quote(address.host)} does not resolve ({error.strerror})") from None


def _require_data_folder(path: Path) -> None:
    _require_writable("data_dir", path, is_folder=True)
    marker = path / folder.MARKER
    if path.exists() and (folder.volumes(path) or (marker.exists() and marker.stat().st_size)):
        folder.require_format(path)


def _require_writable(name: str, path: Path, *, is_folder: bool) -> None:
    """What is missing would be created in the nearest folder that exists."""
    nearest = next(each for each in (path, *path.parents) if os.access(each, os.F_OK))
    needs_folder = is_folder or nearest != path
    if nearest.is_dir() != needs_folder:
        raise Invalid(f"{name}: {nearest} is {'not ' * needs_folder}a folder")
    if not os.access(nearest, os.W_OK | (os.X_OK if needs_folder else 0)):
        raise Invalid(f"{name}: this user cannot write to {nearest}")
