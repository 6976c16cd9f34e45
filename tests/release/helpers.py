"""An `Installation` runs one version of the package in subprocesses: its scripts, its commands and its brokers."""

import contextlib
import os
import re
import subprocess
import textwrap
import tomllib
from dataclasses import dataclass
from pathlib import Path

from tests.helpers import PATIENCE, in_thread, run_script, start_python

STARTUP = Path(__file__).parent / "startup"


@dataclass(frozen=True)
class Server:
    """A server is a running broker or relay."""

    address: str
    process: subprocess.Popen

    def stop(self):
        self.process.terminate()
        self.process.wait(PATIENCE)

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)


class Installation:
    """An installation makes a source tree the one that subprocesses import, in place of what pip has installed."""

    def __init__(self, tree, scratch):
        self.tree = tree
        pyproject = tomllib.loads((tree / "pyproject.toml").read_text("utf-8"))
        packages = [tree / path for path in pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]]
        self.package_file = next(path for path in packages if path.name == "tensorbroker") / "__init__.py"
        self._records = scratch / "imports"
        self._records.mkdir()
        _write_metadata(pyproject["project"], scratch)
        self.variables = {
            "PYTHONPATH": os.pathsep.join(map(str, [STARTUP, *(path.parent for path in packages), scratch])),
            "INTENDED_PACKAGES": os.pathsep.join(map(str, packages)),
            "IMPORT_RECORDS": str(self._records),
        }

    def checked_pids(self):
        """The result holds each process so far that has shown this version's `tensorbroker.__file__`."""
        records = self._records.iterdir()
        return {int(record.name) for record in records if record.read_text("utf-8") == str(self.package_file)}

    def start_python(self, *arguments, **options):
        return start_python(*arguments, env=os.environ | self.variables, **options)

    def run_script(self, source, *arguments, **options):
        """A script finds `arguments` in `sys.argv[1:]`, and must exit with 0. The result has its two outputs."""
        check = f"import tensorbroker; assert tensorbroker.__file__ == {str(self.package_file)!r}\n"
        return run_script(check + textwrap.dedent(source), *arguments, env=os.environ | self.variables, **options)

    def run_command(self, *arguments):
        """The `tensorbroker` command runs with these arguments, and must exit with 0."""
        with self.start_python("-m", "tensorbroker", *arguments, stderr=subprocess.STDOUT) as process:
            output = process.communicate(timeout=2 * PATIENCE)[0]
        assert process.returncode == 0, output
        assert process.pid in self.checked_pids()

    @contextlib.contextmanager
    def serve(self, *flags):
        """A `Server` runs on free loopback ports until the block ends. `--upstream ADDRESS` makes it a relay."""
        command = "serve", "--bind", "tcp://127.0.0.1:0", "--http", "127.0.0.1:0", "--log-level", "warning", *flags
        with self.start_python("-m", "tensorbroker", *command, stderr=None) as process:
            banner = in_thread(process.stdout.readline).result(PATIENCE)
            assert banner, "the server exited at its start, and the captured stderr says why"
            assert process.pid in self.checked_pids()
            server = Server(re.findall(r"tcp://[\d.]+:\d+", banner)[-1], process)  # A relay names its upstream first.
            try:
                yield server
            finally:
                server.stop()


def _write_metadata(project, folder):
    """The command finds `train` through entry points, which must be this version's and not those that pip wrote."""
    metadata = folder / f"{project['name']}-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project['name']}\nVersion: {project['version']}\n"
    )
    lines = []
    for group, entries in project.get("entry-points", {}).items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in entries.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
