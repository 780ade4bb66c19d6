"""The report, in a real browser."""

import fnmatch
import os
import shlex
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
    page.locator("#tree summary", has_text="layer 2").click()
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


@pytest.fixture(scope="module")
def wide_plan():
    graph = shardsat.load_model("llama3-8b", train=True, layers=3, batch=64, seq=1024)
    pins = {"*.up_proj.weight": "[-, tp]"}
    return shardsat.plan(graph, "dp=32,tp=8", train=True, pins=pins, recompute="block", gap=0.02)


@pytest.fixture
def show(visit, tmp_path):
    def open_plan(plan, **keywords):
        (tmp_path / "page.html").write_text(shardsat.html_report(plan, **keywords))
        return visit(tmp_path / "page.html")

    return open_plan


def test_the_search_matches_what_a_pin_would(wide_plan, show):
    page, tensors = show(wide_plan, baselines=False), wide_plan.tensors

    def found(query):
        page.fill("#search", query)
        return page.locator("#tree .row > :first-child").evaluate_all("all => all.map(each => each.title)")

    held = {name: str(each) for name, each in tensors.items() if ":" not in name and name in wide_plan.graph.types}
    for query in ("[-, tp]", "[-,tp]", "[None, 'tp']"):
        assert set(found(query)) == {name for name, layout in held.items() if layout == "[-, tp]"} != set()
    assert set(found("*.[01].mlp.*")) == set(fnmatch.filter(held, "*.[01].mlp.*")) != set()
    assert found("block.1.query") == ["block.1.query"]
    name = "model.layers.2.self_attn.o_proj.weight"
    assert found(f"{name}:grad") == [name]
    assert f"gradient {tensors[f'{name}:grad']}" in page.inner_text("#picture")
    assert page.inner_text("#picture h3") == name


def test_every_device_of_a_large_mesh_can_be_read(wide_plan, show):
    page = show(wide_plan, baselines=False)
    page.fill("#search", "model.layers.0.mlp.up_proj.weight")
    mesh = page.locator("#picture svg").nth(1)
    assert mesh.locator("text:not(.quiet)").all_text_contents() == [str(device % 8) for device in range(256)]
    page.fill("#picture input", "253")
    assert "dp=31, tp=5, it holds block 5: [0:14336, 2560:3072]" in page.inner_text("#picture")


def test_bars_labels_and_the_peak_say_what_they_are(wide_plan, show):
    page = show(wide_plan)
    for table in page.locator("#verdict table").all():
        rows = table.evaluate(
            "table => [...table.rows].slice(1)"
            ".map(row => [row.querySelector('.bar').style.width, row.cells[2].textContent])"
        )
        (own, _), *others = [(float(width[:-1]), ratio) for width, ratio in rows]
        assert [width for width, _ in others] == [
            pytest.approx(own * float(ratio[:-1]), abs=0.06 * float(ratio[:-1]) + 0.6) for _, ratio in others
        ]
    labels = page.locator("#progress text[text-anchor=end]").all_text_contents()
    assert len(set(labels)) == len(labels) > 1
    top = min(float(each.split(",")[1]) for each in page.get_attribute("#memory polygon", "points").split())
    assert float(page.get_attribute("#memory .peak", "cy")) == pytest.approx(top, abs=0.2)
    assert all(word in page.inner_text("#memory") for word in ("At the peak:", "that makes", "on a device"))
    assert "net" in page.inner_text("#losses")
    assert "block.0-2.gate" in page.inner_text("#recomputed")


def test_a_lowered_limit_shows(wide_plan, show):
    data = wide_plan.to_json()
    data["options"]["memory"] = wide_plan.peak_memory_bytes - 1
    page = show(shardsat.Plan.from_json(data))
    assert "does not fit" in page.inner_text(".figures")
    assert page.inner_text("#verdict .own td:last-child") == "no"


@pytest.fixture(scope="module")
def whole_job():
    graph = shardsat.load_model("gpt2", train=True, layers=4, batch=8, seq=256)
    return plan_of(graph, devices=4, train=True, pipeline=2, hardware="a100", memory="20GiB", recompute="none")


def test_nothing_is_cut_off_in_any_window(wide_plan, whole_job, show):
    for plan in (wide_plan, whole_job):
        page = show(plan)
        page.fill("#search", "weight")
        for width in (390, 640, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            spilling = page.eval_on_selector_all(
                "html, section, section > .scroll, details > .scroll, .tall, .row > *",
                "all => all.filter(each => each.scrollWidth > each.clientWidth + 1)"
                ".map(each => each.outerHTML.slice(0, 200))",
            )
            assert spilling == [], width


def test_the_header_has_the_command_that_repeats_the_job(wide_plan, whole_job, show, cli, tmp_path):
    for plan in (wide_plan, whole_job):
        program, *words = shlex.split(show(plan, baselines=False).inner_text("#command"))
        assert (program, cli(*words, "--threads", plan.options.threads, "-o", tmp_path / "again.json")[0]) == (
            "shardsat",
            0,
        )
        again = shardsat.Plan.load(tmp_path / "again.json")
        assert (again.graph.types, again.options.pins, again.options.memory) == (
            plan.graph.types, plan.options.pins, plan.options.memory
        )  # fmt: skip
        assert again.cost == pytest.approx(plan.cost, rel=plan.options.gap)


def test_a_whole_job_shows_its_schedule_and_its_candidates(whole_job, show):
    page, pipeline = show(whole_job, baselines=False), whole_job.pipeline
    passes = page.locator("#timetable .forward, #timetable .backward").evaluate_all(
        "all => all.map(each => each.getAttribute('d'))"
    )
    assert "".join(passes).count("M") == 2 * pipeline.ranks * pipeline.interleave * pipeline.microbatches
    assert page.locator("#stages .bar").count() == 2 * pipeline.ranks
    across = {
        kind: page.locator(f"#candidates circle.{kind}").evaluate_all(
            "all => all.map(each => +each.getAttribute('cx'))"
        )
        for kind in ("best", "recipe", "bounded")
    }
    bounds = [each.cost for each in whole_job.searched.rivals if each.peak_memory_bytes is None]
    assert across["best"][0] <= min(across["recipe"])
    assert sum(each < across["best"][0] for each in across["bounded"]) == sum(each < whole_job.cost for each in bounds)


def test_a_recipes_page_has_the_settings_that_launch_it(show):
    graph = shardsat.load_model("llama3-8b", train=True, layers=2, batch=8, seq=512)
    launch = show(shardsat.estimate(graph, "dp=2,tp=2,pp=2,micro_batch=1", train=True), baselines=False).text_content(
        "#launch"
    )
    assert "--pipeline-model-parallel-size 2" in launch and "deepspeed" not in launch
