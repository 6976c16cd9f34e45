"""An `Interpreter` is a lasting process of one version, which calls the functions of `programs/` for the tests.

All the tests share one for each version, because importing torch takes seconds. Arguments and results travel as JSON.
"""

import contextlib
import json

import pytest

from tests.helpers import PATIENCE, in_thread
from tests.release.history import ROOT


class Interpreter:
    def __init__(self, installation):
        self._installation = installation
        self._running = contextlib.ExitStack()
        self._process = None

    def call(self, program, *arguments):
        """A program is a function in `programs/`, named as "module.function"."""
        return self.ask("call", program, *arguments)

    @contextlib.contextmanager
    def connect(self, address, **options):
        """A `Client` lives in the process until the block ends. The options are those of `tb.connect`."""
        client = Client(self, self.ask("connect", address, options))
        try:
            yield client
        finally:
            if self._process:
                self.ask("close", client.number)

    def ask(self, *request):
        """The process is started at the first request, and again after one that it did not answer."""
        if not self._process:
            starting = self._installation.start_python("-m", "tests.release.programs", cwd=ROOT, stderr=None)
            self._process = self._running.enter_context(starting)
        try:
            print(json.dumps(request, default=str), file=self._process.stdin, flush=True)
            line = in_thread(self._process.stdout.readline).result(PATIENCE)
            assert line, "the interpreter exited, and the captured stderr says why"
        except BaseException:
            self.close()
            raise
        reply = json.loads(line)
        assert reply["package"] == str(self._installation.package_file)
        if "failure" in reply:
            pytest.fail(f"{request} failed with {reply['package']}:\n{reply['failure']}", pytrace=False)
        return reply["result"]

    def close(self):
        self._process = None
        self._running.close()


class Client:
    """A client stands for a `tb.Client` in an interpreter."""

    def __init__(self, interpreter, number):
        self._interpreter = interpreter
        self.number = number

    def run(self, program, *arguments):
        """The program gets the `tb.Client` as its first argument. One that is a generator runs to its first `yield`."""
        return self._interpreter.ask("run", self.number, program, *arguments)

    def resume(self):
        """The last generator that this client ran goes on to its next `yield`, or to its end."""
        return self._interpreter.ask("resume", self.number)
