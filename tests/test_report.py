"""The report, in a real browser with no network."""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import LINE, own, run_cli, run_grid, run_json, stored_episodes

import vlatune
from vlatune.report.findings import RunReport
from vlatune.report.page import write_report
from vlatune.runs.store import open_store, read_store

COINS = {"model": own("Gaussian"), "env": LINE.replace(":Line", ":Coins"), "workers": 1}
FIGURES = {
    *("Success by s and N", "Interaction", "Success against latency", "Paired differences"),
    *("Reward over steps", "Time to success", "Distribution of maximum reward", "Maximum reward"),
    *("Latency", "Seam jump", "Reversal rate", "Spread"),
}
SURVEY = """() => {
    const brightness = rgb => rgb.match(/[\\d.]+/g).slice(0, 3).reduce((a, b) => a + +b, 0) / 3
    const labels = [...document.querySelectorAll("svg text")]
    const inside = (part, whole) => part.left >= whole.left - 1 && part.right <= whole.right + 1
    return {
        overflow: document.documentElement.scrollWidth - innerWidth,
        page: brightness(getComputedStyle(document.body).backgroundColor),
        ink: [document.body, ...labels].map(text => brightness(
            getComputedStyle(text)[text === document.body ? "color" : "fill"])),
        smallest: Math.min(...labels.map(
            t => parseFloat(getComputedStyle(t).fontSize) * t.ownerSVGElement.getScreenCTM().a)),
        cut: labels.filter(
            t => !inside(t.getBoundingClientRect(), t.ownerSVGElement.getBoundingClientRect())
        ).length,
        marks: Object.fromEntries([...document.querySelectorAll("figure:has(h3)")].map(figure => [
            figure.querySelector("h3").textContent,
            [...figure.querySelectorAll("td, path, use")].filter(mark => {
                const style = getComputedStyle(mark), box = mark.getBoundingClientRect()
                const isColoured = [style.fill, style.stroke, style.backgroundColor].some(
                    colour => new Set((colour.match(/\\d+/g) || []).slice(0, 3)).size > 1)
                return isColoured && box.width + box.height > 0
            }).length,
        ])),
    }
}"""


@pytest.fixture(scope="module")
def visit():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser, trouble = playwright.chromium.launch(executable_path=chromium, args=quiet), []

        def visit(path, width=1200, scheme="light"):
            viewport = {"width": width, "height": 800}
            page = browser.new_page(viewport=viewport, color_scheme=scheme, offline=True)
            for event in ("console", "pageerror", "dialog"):
                page.on(event, lambda found: trouble.append(found))
            page.on("request", lambda r: r.url.startswith(("file", "data")) or trouble.append(r))
            page.goto(Path(path).absolute().as_uri())
            assert trouble == []
            return page

        yield visit


@pytest.fixture(scope="module")
def pusht(tmp_path_factory):
    run = run_grid(s=[8, 24], episodes=12, out=tmp_path_factory.mktemp("pusht")).run
    run_json("video", run, "--limit", 1)
    return run


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
def test_every_figure_is_drawn_and_can_be_read(visit, pusht, width, scheme):
    page = visit(pusht / "report.html", width, scheme)
    found = page.evaluate(SURVEY)
    assert found["marks"].keys() == FIGURES
    assert min(found["marks"].values()) >= 3
    assert (found["overflow"], found["cut"], found["page"] < 50) == (0, 0, scheme == "dark")
    assert min(abs(ink - found["page"]) for ink in found["ink"]) > 150
    assert found["smallest"] >= 8.5
    assert page.locator("h1 + .verdict").bounding_box()["y"] < 200
    seconds = page.locator("video").evaluate("video => video.play().then(() => video.duration)")
    assert seconds == pytest.approx(30.1, abs=0.2)


def test_the_curves_are_those_of_the_stored_episodes(pusht):
    rows = [row for row in stored_episodes(pusht) if '"s": 8, "N": 2' in row[0]]
    rewards = [np.frombuffer(row[8]) for row in rows]
    with read_store(pusht) as store:
        entry = RunReport(store).entries[0]
        for step in (1, 100, 300):
            assert entry.reward_by_step[step - 1] == pytest.approx(
                np.mean([r[:step].max() for r in rewards])
            )
            assert entry.solved_by_step[step] == np.mean(
                [row[3] and row[5] <= step for row in rows]
            )


def test_names_stay_text_and_the_figures_agree_everywhere(visit):
    result = run_grid(**COINS, s=2, N=[2, 10], episodes=150, prompt="</dd><img src=x>", out="=run")
    found = run_json("report", "=run")
    page = visit(found["report"])
    assert page.locator("script, img").count() == 0
    assert page.locator(".tasks th", has_text="<script>x</script>").count() == 1
    assert page.locator(".verdict").inner_text().startswith("Use s=2 N=2. ")
    assert "0 worse, 2 better" in page.locator(".tasks").inner_text()

    tables = {}
    for name in ("cells", "tasks", "episodes"):
        with Path(f"=run/{name}.csv").open(encoding="utf-8", newline="") as file:
            tables[name] = list(csv.DictReader(file))
        assert not any(text.startswith("=") for row in tables[name] for text in row.values())
    assert [row["task"] for row in tables["tasks"][:2]] == ["<script>x</script>", "'=1+1"]
    shallow, deep = result.cells
    assert float(tables["cells"][0]["gain"]) == pytest.approx(shallow.success - deep.success)
    assert (
        sum(int(row["success"]) for row in tables["episodes"]) == shallow.successes + deep.successes
    )
    stored = json.loads(Path("=run/report.json").read_text())
    assert stored["runs"][0]["cells"][0]["success_ci"] == list(shallow.success_ci)


def test_a_claim_allows_for_the_number_of_cells():
    def width(**options):
        run = run_grid(**COINS, N=[2, 10], episodes=40, out="run", **options).run
        with read_store(run) as store:
            entry = next(e for e in RunReport(store).entries if str(e.cell) == "s=2 N=2")
        return entry.difference.gain.high - entry.difference.gain.low

    assert width(s=2) * 2.69 / 1.96 == pytest.approx(
        width(s=[1, 2, 3, 4]), rel=0.02
    )  # 7 comparisons


def test_a_cell_that_ran_only_the_hard_task_is_judged_on_that_task():
    options = {**COINS, "env": LINE.replace(":Line", ":Uneven"), "s": 2, "out": "run"}
    (default,) = run_grid(**options, N=10, episodes=400).cells
    (other,) = run_grid(**options, N=2, episodes=400, tasks="hard").cells
    assert other.success < default.success
    (text,) = write_report(["run"])["runs"][0]["recommendations"]
    theirs = default.tasks[0].successes / 400
    assert text.startswith(
        f"Use s=2 N=2. It solved {other.success:.1%} of 400 episodes against {theirs:.1%} "
    )
    assert text.endswith("Both have run only hard.")


def test_runs_are_compared_and_differing_protocols_are_named(visit):
    for out, options in {
        "a": {"N": 2},
        "b": {"N": 10},
        "c": {"N": 10, "seed": 1, "delay": 1},
    }.items():
        run_grid(**COINS, s=2, episodes=150, out=out, **options)
    page = visit(write_report(["a", "b"])["report"])
    assert "it beats every other run" in page.locator(".verdict").first.inner_text()
    assert page.locator(".warning").count() == 0
    done = run_cli("report", "a", "c", "--out", "both")
    assert "they differ in seed, delay" in done.stdout
    assert "a leads, with" in done.stdout
    assert "a: 0; c: 1" in visit("both/report.html").locator(".warning").inner_text()


def test_a_run_that_is_being_written_can_be_reported_and_an_empty_one_cannot():
    run_grid(**COINS, s=2, N=2, episodes=2, out="run")
    with open_store(Path("run")), open_store(Path("empty")):
        assert write_report(["run"])["runs"][0]["cells"][0]["episodes"] == 4
        for folder, message in {"empty": "no episodes yet", "absent": "is not a run"}.items():
            with pytest.raises(vlatune.InputError, match=message):
                write_report([folder])
