"""Every Python block of the README and the docs runs, and every relative link leads somewhere.

The blocks of one page run in order and share their variables. `tb.connect()` reaches a namespace of the page's own.
"""

import contextlib
import re
import textwrap
from pathlib import Path

import pytest
import torch

import tensorbroker as tb
from tensorbroker import _posix

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]

FENCED = re.compile(r"^ *```(?P<language>\w*)[^\n]*\n(?P<code>.*?)^ *```$", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)(?P<path>[^)#\s]*)(?:#(?P<anchor>[^)\s]+))?\)")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def python_blocks(page):
    """Each block's source, padded so that a traceback gives its line in the page."""
    text = page.read_text("utf-8")
    blocks = (block for block in FENCED.finditer(text) if block["language"] == "python")
    return ["\n" * text.count("\n", 0, block.start("code")) + textwrap.dedent(block["code"]) for block in blocks]


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def _reader(monkeypatch, tmp_path, shared_broker, namespace, connect):
    """A reader's surroundings: a running broker and an empty folder. What the page leaves open is closed."""
    monkeypatch.setenv("TENSORBROKER_ADDRESS", shared_broker.address)
    monkeypatch.setenv("TENSORBROKER_NAMESPACE", namespace)
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as opened:
        opened.callback(torch.set_num_threads, torch.get_num_threads())
        for name in "connect", "serve":
            monkeypatch.setattr(tb, name, closed_by(opened, getattr(tb, name)))
        yield
        monkeypatch.undo()


def closed_by(stack, opener):
    return lambda *args, **options: stack.enter_context(opener(*args, **options))


@pytest.mark.usefixtures("_reader")
@pytest.mark.parametrize("page", list(filter(python_blocks, PAGES)), ids=name_of)
def test_the_python_blocks_of_a_page_run(page):
    variables = {"__name__": "__main__"}
    for source in python_blocks(page):
        if ".shared(" in source and not _posix.HAS_SHARED_MEMORY:
            pytest.skip("the rest of the page needs shared memory")
        exec(compile(source, page, "exec"), variables)


def test_relative_links_resolve():
    broken = []
    for page in PAGES:
        for link in LINK.finditer(re.sub(r"`[^`\n]*`", "", prose(page))):
            target = page.parent / link["path"] if link["path"] else page
            if not target.exists() or (link["anchor"] and link["anchor"] not in anchors(target)):
                broken.append(f"{name_of(page)}: {link[0][1:]}")
    assert broken == []


def test_the_readme_links_every_page():
    linked = {ROOT / link["path"] for link in LINK.finditer(prose(PAGES[0]))}
    assert [name_of(page) for page in PAGES[1:] if page not in linked] == []


MAX_PAGES = 40


def test_the_manual_stays_short():
    assert len(PAGES[1:]) <= MAX_PAGES, "merge pages that have grown alike"


MAX_CELL_CHARACTERS = 200


def table_cells(page):
    """Each cell as it is read: a link counts as its text."""
    rows = re.findall(r"^ *\|(.*)$", prose(page), re.MULTILINE)
    cells = (cell.strip() for row in rows for cell in re.split(r"(?<!\\)\|", row))
    return [re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", cell) for cell in cells]


def test_no_table_cell_is_a_paragraph():
    cells = [(name_of(page), cell) for page in PAGES for cell in table_cells(page)]
    assert [f"{name}: {cell}" for name, cell in cells if len(cell) > MAX_CELL_CHARACTERS] == []
