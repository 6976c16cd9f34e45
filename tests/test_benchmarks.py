import signal

import pytest
from click.testing import CliRunner

from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.harness.figures import Row

pytestmark = pytest.mark.system


def run(*arguments):
    handler = signal.getsignal(signal.SIGTERM)
    try:
        return CliRunner().invoke(main, arguments)
    finally:
        signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    ("name", "targets"), {"handover": 2, "scaling": 3, "memory": 3, "pixels": 4, "load": 5}.items()
)
def test_a_benchmark_without_peers_measures_all_its_targets(name, targets):
    result = run("--quick", name)
    assert result.exit_code == 0, result.output
    assert result.output.count("| not judged |") == targets


@pytest.mark.parametrize(("met", "code", "word"), [(True, 0, "met"), (False, 1, "**missed**")])
def test_a_miss_sets_the_exit_code(monkeypatch, met, code, word):
    monkeypatch.setitem(BENCHMARKS, "memory", lambda effort: [Row("size", "2 B", "1 B", met), Row("time", "1 s")])
    result = run("memory")
    assert result.exit_code == code
    assert f"| size | 2 B | 1 B | {word} |" in result.output
