"""`python -m tests.fuzz [--runs N] [wire|requests|journal|files]`. Each target runs in a process of its own."""

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

TARGETS = "wire", "requests", "journal", "files"

_RAM = "/dev/shm" if Path("/dev/shm").is_dir() else None  # Two targets write a file for each input.


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Fuzzes with atheris.")
    parser.add_argument("targets", nargs="*", metavar="target", help=f"any of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--runs", type=int, default=1_000_000, help="inputs for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--seconds", type=int, default=3600, help="the cap on each target's time")
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz"), help="where logs and findings go")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="feeds one target a finding, without atheris")
    options = parser.parse_args()
    if set(options.targets) - set(TARGETS) or (options.replay and len(options.targets) != 1):
        parser.error(f"the targets are {', '.join(TARGETS)}, and --replay needs exactly one")
    if options.replay:
        _replay(options.targets[0], options.replay)
    else:
        passed = [_fuzz(name, options) for name in options.targets or TARGETS]
        sys.exit(not all(passed))


def _fuzz(name, options):
    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / f"{name}.log"
    with tempfile.TemporaryDirectory(dir=_RAM) as folder, log.open("w") as errors:
        arguments = name, options.runs, options.seed, folder, options.out
        command = [sys.executable, "-u", "-m", "tests.fuzz.campaign", *map(str, arguments)]
        try:
            code = subprocess.run(command, stderr=errors, timeout=options.seconds).returncode
        except subprocess.TimeoutExpired:
            print(f"{name}: FAILED to finish within {options.seconds:,} s")
            return False
    if code:
        print(f"{name}: FAILED with exit code {code}; see {log}")
    return not code


def _replay(name, path):
    with tempfile.TemporaryDirectory() as folder:
        target = importlib.import_module(f"tests.fuzz.{name}").Target(Path(folder))
        for line in path.read_text().splitlines():
            target.feed(bytes.fromhex(line))
        target.close()
    print(f"{name}: no finding")


if __name__ == "__main__":
    main()
