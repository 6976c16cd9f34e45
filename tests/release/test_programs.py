"""The programs in a release's docs and examples run on today's package, just as today's own are run."""

from pathlib import Path

import pytest

import tensorbroker as tb
from tests import test_docs, test_examples
from tests.release.history import released_files

pytestmark = pytest.mark.system

_reader = test_docs._reader


@pytest.fixture(autouse=True)
def _on_the_current_package(current, monkeypatch):
    """This process has today's package, and each process that it starts must show that it has too."""
    assert Path(tb.__file__).samefile(current.package_file)
    for name, value in current.variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.usefixtures("_reader")
@pytest.mark.parametrize(("version", "page"), released_files("README.md", "docs/*.md", containing="^ *```python"))
def test_the_python_blocks_of_a_released_page_run(install, version, page):
    page = install(version).tree / page
    assert test_docs.python_blocks(page)
    test_docs.test_the_python_blocks_of_a_page_run(page)


@pytest.mark.parametrize(("version", "example"), released_files("examples/*.py"))
def test_a_released_example_runs_cleanly(install, current, version, example, tmp_path):
    before = current.checked_pids()
    test_examples.test_an_example_runs_cleanly(install(version).tree / example, tmp_path)
    assert len(current.checked_pids() - before) >= 2, "the example and its broker must both have today's package"
