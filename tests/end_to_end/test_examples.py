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
from tests.tasks.test_calibrate import log

ROOT = Path(__file__).parents[2]


PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def test_the_manual_has_examples_and_links_for_the_tests_below():
    assert (
        examples("README.md", "text")
        and examples("python.md", "python")
        and examples("quick-start.md", "sh")
        and "](docs/" in PAGES["README.md"]
    )


@pytest.mark.filterwarnings("ignore::shardsat.Notice")
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")])
def test_python_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples(page, "python")), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "sh")])
def test_shell_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("problem.json.gz").write_bytes(gzip.compress(examples("formats.md", "json")[-1].encode()))
    Path("cases.jsonl").write_text(examples("greedy.md", "json")[0])
    Path("one-node.log").write_text(log("all_gather", 1, 8))
    printed = []
    for line in "".join(examples(page, "sh")).splitlines():
        program, *words = shlex.split(line, comments=True)
        # Several processes may end at another plan within the gap.
        status, output, errors = cli(*words, *["--threads", 1] * (words[0] == "plan"))
        assert (program, status) == ("shardsat", 0), (line, errors)
        printed += output.splitlines()
    for shown in filter(str.strip, "".join(examples(page, "text")).splitlines()):
        assert any(is_about(shown, each) for each in printed), shown


def is_about(shown, printed):
    """The same words, times, sizes and ratios. A search may end anywhere within its gap."""
    words = [re.sub(r"[\d.]+", "", each).split() for each in (shown, printed)]
    figures = [list(map(float, re.findall(r"(\d+\.\d+)[ x]", each))) for each in (shown, printed)]
    return words[0] == words[1] and figures[0] == pytest.approx(figures[1], rel=0.01)


def test_a_command_that_is_not_run_has_a_placeholder():
    unrun = (line for text in PAGES.values() for line in re.findall(r"^ +(shardsat .*)", text, re.MULTILINE))
    assert [line for line in unrun if not re.search(r"\b[A-Z]{4,}\b", line)] == []


def test_the_manual_is_short():
    assert len(PAGES) <= 16 and sum(len(text.split()) for text in PAGES.values()) <= 25_000


def test_every_link_leads_somewhere():
    def anchors(path):
        titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        name, text = page.name, page.read_text()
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
