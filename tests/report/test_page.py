"""The report, in a real browser."""

import fnmatch
import shlex

import pytest

import shardsat
from shardsat import Graph, Layout
from shardsat.base.units import format_bytes, format_seconds
from tests.oracles import blocks
from tests.support.plans import plan_of

pytestmark = pytest.mark.xdist_group("browser")


def test_the_page_shows_the_plan_and_its_tree_folds_and_searches(cli, visit, tmp_path):
    job = "llama3-8b --layers 12 --train --mesh dp=4,tp=8 --seq 2048 --memory 16GiB --gap 0.01"
    assert cli("compare", *job.split(), "--html", tmp_path / "page.html", "-o", tmp_path / "plan.json")[0] == 0
    plan, page = shardsat.Plan.load(tmp_path / "plan.json"), visit(tmp_path / "page.html")
    figures = page.inner_text(".figures")
    assert format_seconds(plan.step_seconds) in figures and format_bytes(plan.peak_memory_bytes) in figures
    assert "tensor and sequence parallel" in page.inner_text("#verdict")
    assert "better" in page.inner_text("#losses") and "limit 16.00 GiB" in page.text_content("#memory")
    assert page.locator("#progress polyline").count() == 2
    top = min(float(each.split(",")[1]) for each in page.get_attribute("#memory polygon", "points").split())
    limit = float(page.eval_on_selector("#memory .limit", "line => parseFloat(line.style.top)"))
    assert (100 - top) / (100 - limit) == pytest.approx(plan.peak_memory_bytes / plan.options.memory, abs=0.005)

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


@pytest.fixture(scope="module")
def wide_plan():
    graph = shardsat.load_model("llama3-8b", train=True, layers=3, batch=64, seq=1024)
    pins = {"*.up_proj.weight": "[-, tp]"}
    return shardsat.plan(graph, "dp=32,tp=8", train=True, pins=pins, recompute="block", gap=0.02)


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
    assert page.inner_text("#picture h3") == f"{name}:grad"
    assert found("no such tensor") == [] and page.locator("#picture svg, #picture h3").count() == 0


def test_every_device_of_a_large_mesh_can_be_read(wide_plan, show):
    page = show(wide_plan, baselines=False)
    page.fill("#search", "model.layers.0.mlp.up_proj.weight")
    mesh = page.locator("#picture svg").nth(1)
    assert mesh.locator("text:not(.quiet)").all_text_contents() == [str(device % 8) for device in range(256)]
    page.fill("#picture input", "253")
    assert "dp=31, tp=5, it holds block 5: [0:14336, 2560:3072]" in page.inner_text("#picture")
    assert page.locator("#picture .marked").evaluate_all("all => all.map(each => each.dataset.block)") == ["5", "5"]
    assert mesh.locator("rect").nth(253).get_attribute("class") == "marked"
    frame, mark = page.locator("#picture .scroll").nth(1).bounding_box(), mesh.locator(".marked").bounding_box()
    assert frame["y"] <= mark["y"] <= frame["y"] + frame["height"] - mark["height"] + 2


def test_bars_and_labels_say_what_they_are(wide_plan, show):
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
    labels = page.locator("#progress .level").all_text_contents()
    assert len(set(labels)) == len(labels) > 1
    assert all(word in page.inner_text("#memory") for word in ("At the peak:", "that makes", "on a device"))
    assert "net" in page.inner_text("#losses")
    assert "block.0-2.gate" in page.inner_text("#recomputed")


def test_a_lowered_limit_shows(wide_plan, show):
    data = wide_plan.to_json()
    data["options"]["memory"] = wide_plan.peak_memory_bytes - 1
    page = show(shardsat.Plan.from_json(data))
    assert "does not fit" in page.inner_text(".figures")
    assert page.inner_text("#verdict .own td:last-child") == "no"


@pytest.mark.parametrize("kind", ["pipelined", "experts", "estimate"])
def test_all_can_be_read_in_any_window(kind, cases, visit):
    page = visit(cases[kind].page)
    page.eval_on_selector_all("section > details", "all => all.forEach(each => (each.open = true))")
    for width in (320, 390, 761, 1201):
        page.set_viewport_size({"width": width, "height": 800})
        spilling = page.eval_on_selector_all(
            "html, section, .limited, .tall, .row > *, pre",
            "all => all.filter(each => each.scrollWidth > each.clientWidth + 1)"
            ".map(each => each.outerHTML.slice(0, 200))",
        )
        assert spilling == [], width
        # A drawing that is scaled to the window would shrink its labels.
        heights = page.eval_on_selector_all(
            "text, .level span, .limit span, .number", "all => all.map(each => each.getBoundingClientRect().height)"
        )
        assert min(filter(None, heights)) >= 12, width


def test_a_picked_tensors_picture_is_in_view_and_names_its_rank(cases, visit):
    page, last = visit(cases["pipelined"].page), cases["pipelined"].file["pipeline"]["ranks"] - 1
    page.fill("#search", "ln_f.weight")
    for width in (320, 1000, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        page.eval_on_selector("#tree button", "button => button.scrollIntoView({block: 'end'})")
        page.click("#tree button")
        box = page.locator("#picture").bounding_box()
        assert -1 <= box["y"] <= 701 - box["height"], width
    assert f"on rank {last} of the pipeline" in page.inner_text("#picture")
    assert f"At pp={last}," in page.inner_text("#picture")


def test_the_keyboard_reaches_the_picture_in_a_few_presses(cases, visit):
    page = visit(cases["pipelined"].page)

    def focused_after(*keys):
        for key in keys:
            page.keyboard.press(key)
        return page.evaluate("document.activeElement.closest('[id]').id")

    assert focused_after("Tab", "Enter", "Tab") == "picture"
    assert focused_after("Shift+Tab") == "tree"
    assert focused_after("Shift+Tab") == "search"
    page.keyboard.type("*.mlp.c_fc.weight")
    assert focused_after("Tab", "ArrowDown", "ArrowRight", "ArrowRight", "Enter", "Tab") == "picture"
    assert page.inner_text("#picture h3") == "transformer.h.1.mlp.c_fc.weight:optimizer"
    page.fill("#search", "")
    focused_after("Tab", "Home", "ArrowLeft", "ArrowDown", "ArrowRight")
    page.get_by_text("input_ids", exact=True).wait_for()
    assert not page.locator("#tree > details").first.evaluate("folder => folder.open")


def test_the_header_has_the_command_that_repeats_the_job(wide_plan, cases, show, cli, tmp_path):
    for plan in (wide_plan, cases["pipelined"].plan):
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


def test_the_settings_that_launch_a_recipe_are_whole_and_can_be_copied(show):
    graph = shardsat.load_model("llama3-8b", train=True, layers=2, batch=8, seq=512)
    plan = shardsat.estimate(graph, "dp=2,tp=2,pp=2,micro_batch=1", train=True, target="megatron")
    page = show(plan, baselines=False, advice=False)
    assert page.eval_on_selector("#launch pre", "text => text.scrollHeight == text.clientHeight")
    page.click("#launch button")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.press("textarea", "ControlOrMeta+V")
    assert page.input_value("textarea").strip() == shardsat.export(plan, "megatron").strip()
