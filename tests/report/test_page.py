"""The report, in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import shardsat
from shardsat import Graph, Layout
from shardsat.base.units import format_bytes, format_seconds
from tests.oracles import blocks
from tests.support.plans import plan_of

pytestmark = pytest.mark.xdist_group("browser")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the report's tests need chromium on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser):
    """Opens a file with no network, and fails the test on any script error or request for something else."""
    context, faults = browser.new_context(offline=True), []

    def open_page(path):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: faults.extend({request.url} - {path.as_uri()}))
        page.goto(path.as_uri())
        return page

    yield open_page
    context.close()
    assert faults == []


def test_the_page_shows_the_plan_and_its_tree_folds_and_searches(cli, visit, tmp_path):
    job = "llama3-8b --layers 12 --train --mesh dp=4,tp=8 --seq 2048 --memory 16GiB --gap 0.01"
    assert cli("compare", *job.split(), "--html", tmp_path / "page.html", "-o", tmp_path / "plan.json")[0] == 0
    plan, page = shardsat.Plan.load(tmp_path / "plan.json"), visit(tmp_path / "page.html")
    figures = page.inner_text(".figures")
    assert format_seconds(plan.step_seconds) in figures and format_bytes(plan.peak_memory_bytes) in figures
    assert "tensor and sequence parallel" in page.inner_text("#verdict")
    assert "better" in page.inner_text("#losses") and "limit 16.00 GiB" in page.text_content("#memory")
    assert page.locator("#progress polyline").count() == 2
    top = min(
        float(point.split(",")[1]) for point in page.locator("#memory polygon").first.get_attribute("points").split()
    )
    limit = float(page.get_attribute("#memory .limit", "y1"))
    assert (190 - top) / (190 - limit) == pytest.approx(plan.peak_memory_bytes / plan.options.memory, abs=0.005)

    assert page.locator("#tree .row").count() < 30  # Closed folders are not built, so depth costs nothing.
    page.get_by_text("activations", exact=False).and_(page.locator("#tree summary")).click()
    page.locator("#tree summary", has_text="block 3").click()
    page.get_by_text("block.2.gated = multiply").wait_for()
    name = "model.layers.7.mlp.down_proj.weight"
    page.fill("#search", "LAYERS.7 down")
    assert page.locator("#tree .row span").first.inner_text() == name
    page.locator("#tree .row button").nth(2).click()
    assert f"optimizer {plan.tensors[f'{name}:optimizer']}" in page.inner_text("#picture")

    def background(scheme):
        page.emulate_media(color_scheme=scheme)
        return sum(page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/g).map(Number)"))

    assert background("dark") < 150 < 600 < background("light")


def test_names_stay_text_and_the_picture_has_each_devices_block(cli, visit, tmp_path):
    attack = '</script><img src=x onerror="console.log(1)">{{ 7*7 }}<!--'
    graph, layout = Graph(attack), Layout.parse("[c*a, b]")
    graph.output(
        graph.op("matmul", graph.input("__proto__", [4, 8]), graph.parameter(f"a.{attack}", [8, 6]), name=attack)
    )
    plan = plan_of(graph, "a=2,b=3,c=2", pins={f"a.{attack}": layout})
    plan.save(tmp_path / "plan.json")
    assert cli("report", tmp_path / "plan.json")[0] == 0
    page = visit(tmp_path / "plan.html")
    assert (page.locator("img").count(), attack in page.title(), attack in page.inner_text("#picture")) == (
        0,
        True,
        True,
    )
    cells = (
        page.locator("#picture svg").nth(1).locator("rect").evaluate_all("all => all.map(each => +each.dataset.block)")
    )
    regions = [blocks.region((4, 3), layout, plan.mesh, device) for device in blocks.devices(plan.mesh)]
    assert cells == [rows.start * 3 + columns.start for rows, columns in regions]

    (tmp_path / "notebook.html").write_text(plan._repr_html_())
    assert attack in visit(tmp_path / "notebook.html").frame_locator("iframe").locator("#picture").inner_text()
    assert "infeasible" in plan_of(graph, "2", memory=1)._repr_html_()


def test_every_column_of_every_table_has_one_heading(visit, tmp_path):
    plan = shardsat.plan(shardsat.load_model("gpt2", train=True, layers=1), "8", train=True)
    (tmp_path / "page.html").write_text(shardsat.html_report(plan))
    widths = visit(tmp_path / "page.html").eval_on_selector_all(
        "table", "tables => tables.map(table => [...table.rows].map(row => row.cells.length))"
    )
    assert len(widths) > 1 and [rows[0] for rows in widths] == [max(rows[1:]) for rows in widths]
