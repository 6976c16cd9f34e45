"""Runs the scripts of `benchmarks.systems`, each in its own environment, where nothing but loopback can be reached."""

import contextlib
import functools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import release
from benchmarks.harness.figures import Skipped, per_second
from benchmarks.harness.workloads import ROOT

Run = dict[str, dict[str, float]]
"""Items a second, by system and then by figure."""

_REQUIREMENTS = {
    "reverb": ["dm-reverb==0.14.0", "tensorflow-cpu==2.14.*", "numpy<2"],
    # TorchRL's compiled sum tree loads only beside the torch that it was built for.
    "torch": ["torch==2.14.1", "torchrl==0.14.1", "ray==2.61.0", "cpprb==11.0.0", "redis==8.2.1", "hiredis"],
}
# These are built from source, so each joins its environment only when a benchmark needs it.
_BUILT = {"faster-fifo": "faster-fifo==1.5.2"}
_RELEASED = {"released shm": "shm", "released tcp": "tcp", "released crowd": "crowd"}  # Each runs that one's script.
_SYSTEMS = {  # its script, its environment if not ours, and the package whose version counts
    **{variant: (f"ours {variant}", None, None) for variant in ("tcp", "shm", "torch", "keys", "journal")},
    "fast": ("ours fast", None, "numba"),
    "Reverb": ("reverb", "reverb", "dm-reverb"),
    "TorchRL": ("torchrl", "torch", "torchrl"),
    "SliceSampler": ("slices", "torch", "torchrl"),
    "cpprb": ("cpprb", "torch", "cpprb"),
    "Ray": ("ray", "torch", "ray"),
    "torch.multiprocessing": ("torch_queue", "torch", "torch"),
    "TCPStore": ("tcp_store", "torch", "torch"),
    "Redis": ("redis tensors", "torch", "redis"),
    "Redis by tensor": ("redis tensors", "torch", None),
    "Redis as one value": ("redis value", "torch", "redis"),
    "Redis as JSON": ("redis json", "torch", None),
    "Manager.dict": ("manager", None, None),
    "multiprocessing.Queue": ("process_queue", None, None),
    "multiprocessing.Pipe": ("pipe", None, None),
    "faster-fifo": ("fifo", "torch", "faster-fifo"),
    "pyzmq": ("bare_zmq", None, "pyzmq"),
    "crowd": ("crowd", None, None),
}
_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "OMP_NUM_THREADS": "1", "TF_CPP_MIN_LOG_LEVEL": "3"}
_PATIENCE = 300


def alternate(systems: Sequence[str], workload: str, seconds: float, runs: int) -> list[Run]:
    """Runs each system in turn, `runs` times over, so that a slow spell of the machine falls on them all."""
    introduce(systems, runs)
    return [{system: measure(system, workload, seconds, run) for system in systems} for run in range(runs)]


def introduce(systems: Sequence[str], runs: int) -> None:
    _offline()
    versions = dict.fromkeys(filter(None, map(_version, systems)))
    print(f"Peers: {', '.join(versions) or 'the standard library'}. Runs: {runs}, alternating.\n", flush=True)


def ratios(runs: Sequence[Run], figure: str, ours: str, peers: Sequence[str]) -> list[float]:
    """Our rate over that of the fastest peer, in each run."""
    return [run[ours][figure] / max(run[peer][figure] for peer in peers) for run in runs]


def medians(runs: Sequence[Run], figure: str, systems: Sequence[str]) -> str:
    rates = {system: statistics.median(run[system][figure] for run in runs) for system in systems}
    return ", ".join(f"{system} {per_second(rate)}" for system, rate in rates.items())


@functools.cache
def measure(system: str, workload: str, seconds: float, run: int, *, offline: bool = True) -> dict[str, float]:
    """One run's rates. They are remembered, so that two benchmarks that speak of one figure give the same."""
    script, environment, _ = _SYSTEMS[_RELEASED.get(system, system)]
    path = os.pathsep.join(map(str, [release.folder(), ROOT] if system in _RELEASED else [ROOT]))
    with tempfile.TemporaryDirectory() as scratch:
        result, log = Path(scratch, "result.json"), Path(scratch, "log")
        command = [
            *(_offline() if offline else []),
            _python(environment),
            "-m",
            *f"benchmarks.systems.{script} {workload} {seconds}".split(),
        ]
        variables = {**os.environ, **_SETTINGS, "PYTHONPATH": path, "RAY_TMPDIR": scratch}
        with log.open("w") as out:
            child = subprocess.Popen([*command, result], stdout=out, stderr=out, env=variables, process_group=0)
        try:
            child.wait(_PATIENCE)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)  # whatever it started and left
            child.wait()
        if not result.exists():
            raise RuntimeError(f"{system} gave no result on {workload}:\n{log.read_text()[-3000:]}")
        return dict(json.loads(result.read_text()))


@functools.cache
def _offline() -> list[str]:
    """The prefix that gives a command a network namespace of its own."""
    if not (shutil.which("unshare") and shutil.which("ip")):
        raise Skipped("the peers run in a loopback-only network namespace, which needs Linux, unshare and iproute2")
    as_root = ["--map-root-user"] if os.geteuid() else []
    prefix = ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if (tried := subprocess.run([*prefix, "true"], capture_output=True, text=True)).returncode:
        raise Skipped(f"the peers run in a loopback-only network namespace, which was refused: {tried.stderr.strip()}")
    return prefix


def _version(system: str) -> str | None:
    if system in _RELEASED:
        return release.describe()
    _, environment, package = _SYSTEMS[system]
    if package is None:
        return None
    ask = f"import importlib.metadata as m; print(m.version({package!r}))"
    python = _python(environment)
    if package in _BUILT and subprocess.run([python, "-c", ask], capture_output=True).returncode:
        print(f"Building {package}, which needs a C++ compiler", file=sys.stderr)
        subprocess.run([python, "-m", "pip", "install", "-q", _BUILT[package]], check=True)
    return f"{system} ({package} {subprocess.check_output([python, '-c', ask], text=True).strip()})"


def _python(environment: str | None) -> str:
    """The interpreter of a peers' environment, which is installed on first use."""
    if environment is None:
        return sys.executable
    home = Path(os.environ.get("PEER_VENVS") or ROOT / ".peers").absolute() / environment
    if not home.exists():
        print(f"Installing some GB of peers into {home}", file=sys.stderr)
        try:
            subprocess.run([sys.executable, "-m", "venv", home], check=True)
            subprocess.run([home / "bin/pip", "install", "-q", *_REQUIREMENTS[environment]], check=True)
        except BaseException:
            shutil.rmtree(home, ignore_errors=True)
            raise
    return str(home / "bin/python")
