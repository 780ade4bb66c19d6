"""One browser, and one page for each kind of plan, shared by all tests of the report."""

import gzip
import json
import os
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import pytest
from playwright.sync_api import sync_playwright

import shardsat
from shardsat import Plan
from shardsat.planning.reopen import as_priced_today
from shardsat.tasks.compare.comparison import Comparison, beside_baselines

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
OLD_PLAN = Path(__file__).parents[1] / "data" / "plan-format-2-pipeline.json.gz"


class Case(NamedTuple):
    """The page is made from the plan's file alone. For an old plan, `file` has today's prices."""

    plan: Plan
    file: dict
    comparison: Comparison
    page: Path


@pytest.fixture(scope="package")
def cases(tmp_path_factory):
    folder, common = tmp_path_factory.mktemp("pages"), {"train": True, "threads": 1, "gap": 0.05}
    gpt2 = shardsat.load_model("gpt2", train=True, layers=4, batch=8, seq=256)
    mixtral = shardsat.load_model("mixtral-8x7b", train=True, layers=1, batch=8, seq=512)
    llama = shardsat.load_model("llama3-8b", train=True, layers=2, batch=8, seq=512)
    fine_tuning = {"lora": 8, "lora_targets": "q_proj", "base_dtype": "nf4", "offload": "activations"}
    with warnings.catch_warnings(action="ignore", category=shardsat.Notice):
        job = {"hardware": "a100", "memory": "20GiB", "recompute": "none", "tokens": "10B", "price": 2}
        compared = {
            "pipelined": shardsat.compare(gpt2, devices=4, pipeline=2, **job, **common),
            "experts": shardsat.compare(mixtral, "dp=4", precision="fp8", expert_load=1.5, **common),
        }
        estimate = shardsat.estimate(llama, "tp=2,pp=2,micro_batch=1,recompute=block", train=True, **fine_tuning)
        files = {kind: each.plan.to_json() for kind, each in compared.items()}
        files |= {"estimate": estimate.to_json(), "format 2": json.loads(gzip.decompress(OLD_PLAN.read_bytes()))}
        found = {}
        for kind, file in files.items():
            plan, page = Plan.from_json(file), folder / f"{kind}.html"
            page.write_text(shardsat.html_report(plan), "utf-8")
            comparison = compared.get(kind) or beside_baselines(as_priced_today(plan))
            found[kind] = Case(plan, comparison.plan.to_json(), comparison, page)
    return found


@pytest.fixture(scope="package")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the report's tests need chromium on the PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path, args=QUIET).new_context(offline=True)


@pytest.fixture
def visit(browser):
    """Opens a file with no network, and fails the test on any script error or request for something else."""
    faults = []

    def open_page(path):
        page = browser.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: faults.extend({request.url} - {path.as_uri()}))
        page.goto(path.as_uri())
        return page

    yield open_page
    for page in browser.pages:
        page.close()
    assert faults == []


@pytest.fixture
def show(visit, tmp_path):
    def open_plan(plan, **keywords):
        (tmp_path / "page.html").write_text(shardsat.html_report(plan, **keywords), "utf-8")
        return visit(tmp_path / "page.html")

    return open_plan
