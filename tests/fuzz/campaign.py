"""One target under atheris, in this process. libFuzzer never returns, so the last input also makes the report."""

import faulthandler
import importlib.util
import os
import resource
import sys
import time
import traceback
from pathlib import Path

import atheris
import psutil

ADDRESS_SPACE = 4 << 30  # a larger allocation fails at once, even one that is never touched
RESIDENT_MB = 1024
GROWTH_MB = 64  # after the first tenth of the inputs, which fills the caches; libFuzzer's corpus counts too
SECONDS_PER_INPUT = 30

_INSTRUMENTED = {
    "wire": ["tensorbroker.wire", "tensorbroker.protocol.settings"],
    "requests": ["tensorbroker.server.dispatcher", "tensorbroker.server.sessions", "tensorbroker.core"],
    "journal": ["tensorbroker.journal"],
    "files": [
        *("tensorbroker.client.replay", "tensorbroker.images.codec", "tensorbroker.protocol.settings"),
        *("tensorbroker.net.keys", "tensorbroker.protocol.rights", "tensorbroker.server.auth"),
    ],
}


class Campaign:
    def __init__(self, name, runs, folder, out):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        with atheris.instrument_imports(include=["tensorbroker"], exclude=_others(name)):
            module = importlib.import_module(f"tests.fuzz.{name}")
        self._name, self._runs, self._finding = name, runs, out / f"{name}-finding.txt"
        self._target = module.Target(folder)
        self._done, self._started, self._cpu = 0, time.monotonic(), time.process_time()
        self._at_start = self._when_warm = _resident_mb()

    def feed(self, data):
        self._done += 1
        try:
            self._target.feed(data)
            if self._done == self._runs:
                self._target.close()
        except Exception:
            self._finding.write_text("".join(f"{data.hex()}\n" for data in self._target.inputs))
            traceback.print_exc(file=sys.stdout)
            print(f"Repeat it with: python -m tests.fuzz {self._name} --replay {self._finding}")
            self._end(failed=True)
        if self._done == self._runs // 10:
            self._when_warm = _resident_mb()
        if self._done == self._runs:
            self._end(failed=False)

    def _end(self, failed):
        seconds, cpu, at_end = time.monotonic() - self._started, time.process_time() - self._cpu, _resident_mb()
        print(
            f"{self._name}: {self._done:,} runs in {seconds:.0f} s ({cpu:.0f} s of CPU); memory {self._at_start} MB "
            f"at the start, {self._when_warm} MB after a tenth, {at_end} MB at the end"
        )
        print("  " + ", ".join(f"{count:,} {outcome}" for outcome, count in sorted(self._target.outcomes.items())))
        if grew := at_end - self._when_warm > GROWTH_MB:
            print(f"  its memory grew by more than {GROWTH_MB} MB")
        os._exit(failed or grew)


def _others(name):
    """The modules that run at full speed, unwatched."""
    root = Path(importlib.util.find_spec("tensorbroker").origin).parent
    modules = (".".join(path.relative_to(root.parent).with_suffix("").parts) for path in root.rglob("*.py"))
    return [module for module in modules if not module.startswith(tuple(_INSTRUMENTED[name]))]


def _resident_mb():
    return psutil.Process().memory_info().rss >> 20


def main(name, runs, seed, folder, out):
    faulthandler.enable()
    campaign = Campaign(name, int(runs), Path(folder), Path(out))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    flags = {"seed": seed, "max_len": 128, "len_control": 0, "rss_limit_mb": RESIDENT_MB}
    flags |= {"timeout": SECONDS_PER_INPUT, "artifact_prefix": f"{out}/{name}-"}
    atheris.Setup([name, *(f"-{flag}={value}" for flag, value in flags.items())], campaign.feed)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
