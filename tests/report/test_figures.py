"""The page's figures are those of the plan's file, and of `compare` and `advise`."""

import itertools
import math
import re
from dataclasses import replace

import pytest
from msgspec import structs

import shardsat
from shardsat import Layout
from shardsat.base.units import format_bytes, format_seconds
from shardsat.plans.records import TooFew
from shardsat.report.capacity import format_days, format_dollars
from tests.report.reading import printed_rows, rows, seconds

pytestmark = pytest.mark.xdist_group("browser")
PIPELINES = ["pipelined", "estimate", "format 2"]
KINDS = [*PIPELINES, "experts"]


@pytest.mark.parametrize("kind", KINDS)
def test_the_page_agrees_with_the_file_and_with_compare(kind, cases, visit):
    _, file, comparison, path = cases[kind]
    page, printed = visit(path), shardsat.describe_comparison(comparison, full=True)
    step, peak = format_seconds(file["step_seconds"]), format_bytes(file["peak_memory_bytes"])
    tiles = page.locator(".figures b").all_text_contents()
    assert tiles[:4] == [step, f"{file['mfu']:.1%}", format_bytes(file["bytes_sent"]), peak]

    # All that `compare` says before its table, but for the title, which the tiles stand for.
    said = page.locator("header p, #verdict > p").all_text_contents()
    assert set(filter(None, printed.partition("\n\n  ")[0].splitlines()[1:])) <= set(said)
    listed = [row for row in rows(page, "#verdict") if row[0] != "this plan"]
    in_its_order = [[name, *figures, ratio, fits.replace("no", "NO")] for name, ratio, *figures, fits in listed]
    of_baselines = [row for row in printed_rows(printed) if {"yes", "NO"} & set(row)]
    assert sorted(in_its_order) == sorted(row[: len(listed[0])] for row in of_baselines)  # Less the count of repairs.
    for table in ("#verdict > table", "#verdict > details:first-of-type"):
        times = [seconds(row[2]) for row in rows(page, table)[1:]]
        assert times == sorted(times)
    assert not re.search(r"(?<![\w.])-\d", page.inner_text("#verdict"))

    shares = {label: time for label, time, *_ in rows(page, "#time")}
    assert shares["compute"] == format_seconds(file["compute_seconds"])
    assert shares.get("offloading", "0 ns") == format_seconds(file["offload_seconds"])
    widths = page.eval_on_selector_all("#time .bar", "all => all.map(each => parseFloat(each.style.width))")
    assert sum(widths) == pytest.approx(100, abs=0.05 * len(widths))
    legend = page.locator("#memory .legend span").all_text_contents()
    assert legend == [f"{name} {format_bytes(size)}" for name, size in file["memory"].items()]

    # The ring lies on a level stretch of the outline, and no other is higher.
    outline = [tuple(map(float, each.split(","))) for each in page.get_attribute("#memory polygon", "points").split()]
    plot, ring = (page.locator(f"#memory {each}").bounding_box() for each in ("svg", ".ring"))
    x, y = (100 * (ring[at] + ring[size] / 2 - plot[at]) / plot[size] for at, size in (("x", "width"), ("y", "height")))
    (under,) = (start[1] for start, end in itertools.pairwise(outline) if start[0] <= x < end[0])
    assert under == min(height for _, height in outline) == pytest.approx(y, abs=0.1)

    headings = page.eval_on_selector_all("table", "all => all.map(each => [...each.rows].map(row => row.cells.length))")
    assert all(len(set(each)) == 1 for each in headings)


@pytest.mark.parametrize("kind", PIPELINES)
def test_the_schedule_is_the_one_that_gave_the_step(kind, cases, visit):
    page, file = visit(cases[kind].page), cases[kind].file
    pipeline, step = file["pipeline"], file["step_seconds"]
    stages, chunks = pipeline["stages"], pipeline["chunks"]
    assert f"One step of {format_seconds(step)} " in page.inner_text("#stages p")

    # Each rank's boxes are as long as the file says that it is busy, and the last ends with the step.
    paths = "".join(page.eval_on_selector_all("#timetable path", "all => all.map(each => each.getAttribute('d'))"))
    boxes = [tuple(map(int, each)) for each in re.findall(r"M(\d+) (\d+)\.1H(\d+)", paths)]
    width = int(page.get_attribute("#timetable svg", "viewBox").split()[2])
    busy = [sum(end - start for start, own, end in boxes if own == each["rank"]) / width for each in stages]
    assert busy == pytest.approx([each["seconds"] / step for each in stages], abs=0.005)
    assert max(end for *_, end in boxes) == width

    # The critical path runs through passes with no gap, from the start to the end.
    points = [tuple(map(float, each.split(","))) for each in page.get_attribute(".critical", "points").split()]
    assert (points[0][0], points[-1][0]) == (0, width)
    for (start, height), (end, later) in itertools.pairwise(points):
        inside = (min(end, right) - max(start, left) for left, rank, right in boxes if rank == int(height))
        assert end - start == (sum(each for each in inside if each > 0) if height == later else 0)
    assert len({height for _, height in points}) == len({each["rank"] for each in chunks})

    fullest = max(stages, key=lambda each: each["peak_memory_bytes"])["rank"]
    slowest = max(stages, key=lambda each: each["seconds"])["rank"]
    listed = rows(page, "#stages")
    assert [row[-2:] for row in listed] == [
        [format_seconds(each["seconds"]), format_bytes(each["peak_memory_bytes"])] for each in stages
    ]
    assert sum(seconds(row[2]) for row in listed) == pytest.approx(step, rel=0.005)
    for word, rank, section in (("fullest", fullest, "#memory"), ("slowest", slowest, "#time")):
        assert [at for at, row in enumerate(listed) if word in row[0]] == [rank]
        assert f"rank {rank}, the {word}" in page.inner_text(f"{section} h2")


@pytest.mark.parametrize("kind", KINDS)
def test_every_name_that_is_printed_can_be_found(kind, cases, visit):
    page = visit(cases[kind].page)
    found = page.eval_on_selector_all(
        "a.tensor",
        """all => all.map(link => {
            link.click();
            const count = link.closest("tr")?.querySelector("[data-label=count]")?.textContent;
            return [link.textContent, count, document.querySelectorAll("#tree .row").length];
        })""",
    )
    assert len(found) > 5 and [each for each in found if not each[2] or each[2] != int(each[1] or each[2])] == []
    of_the_optimizer = [name for name, category, *_ in rows(page, "#memory") if category == "optimizer"]
    assert all(name.endswith(":optimizer") for name in of_the_optimizer)
    assert of_the_optimizer or kind == "estimate"


def beaten(comparison):
    """With only the baselines that cost clearly more than the plan."""
    costlier = [each for each in comparison.baselines if each.cost > 1.08 * comparison.plan.cost]
    return replace(comparison, baselines=costlier)


def test_a_pipelines_losses_are_those_of_one_device(cases, show):
    plan, comparison = cases["pipelined"].plan, beaten(cases["pipelined"].comparison)
    page, printed = show(comparison), shardsat.describe_comparison(comparison, full=True)
    opening, *losses = page.locator("#losses > p:not(.quiet)").all_text_contents()
    spaced = [" ".join(line.split()) for line in printed.splitlines()]
    assert [line for line in spaced[spaced.index(opening) + 1 :] if " that makes " in line][: len(losses)] == losses
    assert losses
    for baseline in comparison.baselines:
        (rank,) = {loss.rank for loss in baseline.losses}
        names = [name for loss in baseline.losses if loss.op != "send" for name in loss.tensors]
        layers = {int(found[1]) for name in names if (found := re.match(r"block\.(\d+)\.", name))}
        owners = [chunk.rank for chunk in plan.pipeline.chunks for _ in range(chunk.layers)]
        assert {owners[layer] for layer in layers} == {rank}
    assert f"on a device of rank {comparison.best.losses[0].rank}" in opening


def test_a_pipelines_recomputed_sizes_are_those_of_one_device(cases, visit):
    plan, page = cases["estimate"].plan, visit(cases["estimate"].page)
    rank = int(re.search(r"on rank (\d)", page.inner_text("#recomputed"))[1])
    listed = {name: (count, size) for name, _, count, size in rows(page, "#recomputed")}
    name = f"block.{rank}.gate"  # Each rank has one layer.
    tensor, layout = plan.graph.types[name], plan.tensors[name]
    size = tensor.nbytes // plan.pipeline.microbatches // plan.mesh.pieces(layout.split_axes)
    assert listed[name] == ("1", format_bytes(size)) and {count for count, _ in listed.values()} == {"1"}


def facts(page):
    return dict(zip(*(page.locator(f"#job {each}").all_text_contents() for each in ("dt", "dd")), strict=True))


def test_experts_and_precision(cases, visit):
    page, file = visit(cases["experts"].page), cases["experts"].file
    assert facts(page)["Experts"] == "8 in 1 layer, of which a token takes 2"
    assert "1.5 times an even share" in facts(page)["Tokens"]
    assert facts(page)["Products"] == "in fp8 for the 6 linear weights inside the layers"
    listed = rows(page, "#experts")
    assert [row[0] for row in listed] == [name for name in cases["experts"].plan.graph.parameters if "experts" in name]
    for name, text, held, part in listed:
        layout = Layout.parse(file["tensors"][name])
        groups, *others = (math.prod(file["mesh"][axis] for axis in axes) for axes in layout.dims)
        assert (text, held) == (str(layout), f"{8 // groups} of 8")
        assert part == ("all" if math.prod(others) == 1 else f"1/{math.prod(others)}")


def test_an_estimate_has_advice_and_no_search(cases, visit):
    plan, file, comparison, path = cases["estimate"]
    page, advice = visit(path), shardsat.advise(plan)
    printed = printed_rows(shardsat.describe_advice(advice))
    listed = rows(page, "#advice")
    assert len(listed) == len(advice.changes + advice.too_large) > 0 and all(row in printed for row in listed)
    assert page.locator("#progress, #candidates").count() == 0
    less = format_seconds(plan.cost - comparison.best.cost)
    assert f"costs {less} less than the plan" in page.inner_text("#verdict")
    assert (
        facts(page)["Trained"] == f"{file['trainable_parameters']:,} parameters, with LoRA of rank 8 on 2 linear layers"
    )
    assert facts(page)["Parameters"].startswith("1.051B in bf16, 436.2M quantised to nf4")
    assert facts(page)["Offloaded"].startswith(f"activations: {format_bytes(file['host_memory_bytes'])} of ")
    assert file["host_memory_bytes"] > 0 < file["offload_seconds"]


def test_a_whole_job_has_its_budget_and_says_what_each_best_is_the_best_of(cases, show):
    plan, file, comparison, _ = cases["pipelined"]
    fewest = replace(plan, searched=structs.replace(plan.searched, too_few=TooFew(2, "bounds")))
    page, budget = show(beaten(replace(comparison, plan=fewest))), file["budget"]
    tiles = page.locator(".figures b").all_text_contents()
    assert tiles[-2:] == [format_days(budget["days"]), format_dollars(budget["dollars"])]
    assert "the best recipe" in page.inner_text("header")
    assert "The best baseline on this plan's mesh" in page.inner_text("#verdict")
    assert page.locator("#advice").count() == 0
    assert "the job does not fit on 2 devices" in page.inner_text("header")


def test_a_baseline_that_beats_the_plan_is_told_even_if_it_saw_the_plan(cases):
    comparison = cases["experts"].comparison
    cheaper = structs.replace(comparison.best, source="plan", cost=comparison.plan.cost - 0.002)
    said = f"From the plan's own inputs and weights, the greedy merge costs {format_seconds(0.002)} less than the plan."
    assert said in shardsat.describe_comparison(replace(comparison, baselines=[cheaper, comparison.best]))
    assert "From the plan's own" not in shardsat.describe_comparison(comparison)


def test_an_old_plan_claims_nothing_of_its_search(cases, visit):
    stored, page = cases["format 2"].plan, visit(cases["format 2"].page)
    assert stored.lower_bound and page.locator("#progress, #candidates, #advice").count() == 0
    assert f"as stored: {format_seconds(stored.step_seconds)} a step" in page.inner_text("#verdict")
    assert not re.search(r"proved|gap|optimal|ruled out", page.inner_text("body"))
