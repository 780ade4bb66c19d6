"""The README, the manual and the docstrings run as written."""

import doctest
import gzip
import re
import shlex
from pathlib import Path

import pytest

import shardsat
from shardsat.graph import graph
from shardsat.rules.ops import OPS
from shardsat.tasks import strategies as single_op

ROOT = Path(__file__).parents[2]


PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def test_the_manual_has_examples_and_links_for_the_tests_below():
    assert examples("README.md", "python") and examples("quick-start.md", "sh") and "](docs/" in PAGES["README.md"]


@pytest.mark.filterwarnings("ignore::shardsat.Notice")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "sh")])
def test_shell_examples(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("problem.json.gz").write_bytes(gzip.compress(examples("solve.md", "json")[0].encode()))
    for line in "".join(examples(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        assert (program, cli(*words)[0]) == ("shardsat", 0), line


def test_every_link_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for name, text in PAGES.items():
        page = ROOT / name if name == "README.md" else ROOT / "docs" / name
        for file, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)
        ):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), (name, file, anchor)


@pytest.mark.parametrize("module", [graph, single_op])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


def test_every_public_name_and_op_is_documented():
    for module in (shardsat, shardsat.torch, shardsat.jax):
        undocumented = [name for name in module.__all__ if not re.search(rf"`[\w.]*\b{name}\b", PAGES["python.md"])]
        assert undocumented == [] and all(getattr(module, name) for name in module.__all__)
    assert [name for name in OPS if f"`{name}`" not in PAGES["formats.md"]] == []
