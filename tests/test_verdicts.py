"""What a run is said to show: when it is unfinished, reused, compared or read-only."""

import dataclasses
import json
import os
import shlex
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS, own, run_grid, run_tune, stored_episodes
from own_policies import Gaussian

from vlatune.cli.main import app
from vlatune.control.knob_options import Axes
from vlatune.control.profile import Profile
from vlatune.report.findings import RunReport
from vlatune.report.page import write_report
from vlatune.runs import coverage
from vlatune.runs.store import open_store, read_store
from vlatune.stats.confirmation import confirm
from vlatune.sweep.plan import cells_of

pytestmark = pytest.mark.usefixtures("in_process_workers", "steady_latency")


def on(env, **options):
    name = f"{TESTS / 'verdict_envs.py'}:{env}"
    return {"model": own("Gaussian"), "env": name, "s": 2, "workers": 1, "out": "run", **options}


@pytest.fixture(autouse=True)
def no_drawing(monkeypatch):
    """tests/test_report.py looks at the figures, which take a second a page."""
    monkeypatch.setattr("vlatune.report.figures.svg", lambda *_, **__: "")


def report(*folders):
    return write_report(folders or ["run"])


def edit(sql, *values):
    with closing(sqlite3.connect("run/run.sqlite")) as database, database:
        database.execute(sql, values)


def as_version_0_1_stored_it():
    edit("DELETE FROM arrays WHERE name LIKE 'asked %'")
    edit("UPDATE commands SET details = json_remove(details, '$.saves_requests')")


def stop_after(count):
    def progress(now):
        if now.done >= count:
            raise KeyboardInterrupt

    return progress


@pytest.mark.unit
def test_a_stopped_grid_does_not_count_the_successes_that_finished_first():
    options = on("Hasty", N=2, episodes=30)
    with pytest.raises(KeyboardInterrupt):
        run_grid(**options, progress=stop_after(1))
    assert {row[3] for row in stored_episodes("run")} == {1}
    found = report()
    (run,) = found["runs"]
    assert run["cells"] == []
    assert (run["complete"], run["tasks_not_run"]) == (False, ["first", "second"])
    assert "This run is unfinished" in Path(found["report"]).read_text()

    run_grid(**options | {"out": "whole"})
    assert report("run", "whole")["verdict"] == "There is nothing to compare yet in run."
    run_grid(**options)
    (run,) = report()["runs"]
    assert (run["complete"], run["tasks_not_run"]) == (True, [])
    assert (run["cells"][0]["episodes"], run["cells"][0]["successes"]) == (60, 40)


@pytest.mark.unit
@pytest.mark.parametrize("is_from_version_0_1", [False, True])
def test_an_unfinished_grid_counts_only_episodes_that_had_time_to_fail(is_from_version_0_1):
    run_grid(**on("Hasty", N=[2, 10], episodes=30))
    if is_from_version_0_1:
        as_version_0_1_stored_it()
    assert report()["runs"][0]["complete"]

    edit("DELETE FROM episodes WHERE task = 'second' AND NOT success")
    (run,) = report()["runs"]
    assert (run["complete"], run["tasks_not_run"]) == (False, ["second"])
    assert "Tasks with no results yet: second." in run["recommendations"][0]
    for cell in run["cells"]:
        assert (cell["episodes"], cell["successes"]) == (30, 20)
        assert cell["reward"] == pytest.approx(2 / 3)
    assert len(Path("run/episodes.csv").read_text().splitlines()) == 1 + 60
    with read_store(Path("run")) as store:
        assert RunReport(store).entries[0].reward_by_step[-1] == pytest.approx(2 / 3)

    # Episode 8 ran to the limit, so 0 to 7 had the time. Episodes 9 and 10 are only quick.
    edit("DELETE FROM episodes WHERE NOT success AND episode > 8")
    assert [cell["episodes"] for cell in report()["runs"][0]["cells"]] == [8, 8]


@pytest.mark.unit
@pytest.mark.parametrize("is_from_version_0_1", [False, True])
def test_a_grid_that_never_reached_a_cell_is_unfinished_and_recommends_nothing(is_from_version_0_1):
    run_grid(**on("Chance", N=[1, 2, 10], episodes=100))
    if is_from_version_0_1:
        as_version_0_1_stored_it()
    edit("DELETE FROM episodes WHERE json_extract(cell, '$.N') = 1")
    (run,) = report()["runs"]
    assert not run["complete"]
    assert "lacks 200 of its episodes" in run["recommendations"][0]
    assert run["recommendations"][1].startswith("So far s=2 N=2 leads.")


@pytest.mark.unit
def test_trials_that_ran_one_at_a_time_all_count():
    run_grid(**on("Hasty", N=2, episodes=6, tasks="first"))
    edit("DELETE FROM episodes WHERE episode > 1")
    assert report()["runs"][0]["cells"] == []
    with open_store(Path("run")) as store:
        (request,) = coverage.requests_of(store)
        request._replace(is_one_at_a_time=True).save(store, "grid")
    (run,) = report()["runs"]
    assert (run["complete"], run["cells"][0]["episodes"]) == (False, 2)


@pytest.mark.unit
def test_a_stopped_tune_is_unfinished_until_one_finishes():
    options = on("Chance", N=[2, 3], budget=200)
    with pytest.raises(KeyboardInterrupt):
        run_tune(**options, progress=stop_after(40))
    assert not report()["runs"][0]["complete"]
    run_tune(**options | {"budget": 20})
    assert report()["runs"][0]["complete"]


@pytest.mark.unit
def test_tune_leaves_the_default_only_on_evidence():
    result = run_tune(**on("Hasty", N=200, budget=40))
    assert (result.verdict, result.chosen["N"]) == ("cannot tell", 10)
    assert Profile.read(result.profile).N == 10
    assert result.ms_per_step == result.default_ms_per_step
    assert "The profile holds the default, s=2 N=10." in result.summary


@pytest.mark.unit
def test_a_default_over_the_latency_limit_is_left_without_evidence():
    class Deep(Gaussian):
        spec = dataclasses.replace(Gaussian.spec, N=1000)

    options = on("Hasty", model=Deep(), N=1, budget=20)
    first = run_tune(**options)
    limit = (first.race[0].ms_per_step + first.default_ms_per_step) / 2
    result = run_tune(**options, max_ms_per_step=limit)
    assert (first.chosen["N"], result.chosen["N"], result.verdict) == (1000, 1, "cannot tell")
    assert "holds s=2 N=1, because the default is over" in result.summary


@pytest.mark.unit
@pytest.mark.parametrize("is_from_version_0_1", [False, True])
def test_a_confirmation_runs_no_episode_that_a_grid_has_shown(is_from_version_0_1):
    run_grid(**on("Chance", N=[2, 10], episodes=50))
    if is_from_version_0_1:
        as_version_0_1_stored_it()
    before = set(stored_episodes("run"))
    result = run_tune(**on("Chance", N=2, budget=82))
    new = set(stored_episodes("run")) - before
    assert len(new) == 2 * result.confirmation.episodes == 80
    solved = [row[3] for row in new if json.loads(row[0])["N"] == 10]
    assert result.confirmation.default_success == np.mean(solved)
    assert run_tune(**on("Chance", N=2, budget=82)).confirmation == result.confirmation


@pytest.mark.unit
@pytest.mark.parametrize(("episodes", "earlier_cells"), [(6, 0), (10, 3)])
def test_a_confirmation_allows_for_a_grid_that_used_its_starts(episodes, earlier_cells):
    run_grid(**on("FewStarts", N=[1, 2, 3, 10], episodes=episodes))
    result = run_tune(**on("FewStarts", N=2, budget=40))
    assert result.confirmation.earlier_cells == earlier_cells


@pytest.mark.unit
def test_the_cells_of_an_earlier_grid_count_as_comparisons():
    index = np.arange(200)
    flips = index < 30, index >= 185
    assert confirm(*flips, None, False, 0.02).verdict == "better"
    assert confirm(*flips, None, False, 0.02, earlier_cells=11).verdict == "cannot tell"


@pytest.mark.unit
def test_more_episodes_are_not_promised_where_the_starts_are_too_few():
    starts = np.arange(300) % 3
    found = confirm(starts < 2, starts == 2, starts, False, 0.02)
    assert (found.verdict, found.more_episodes) == ("cannot tell", None)


@pytest.mark.unit
def test_the_terminal_and_the_page_name_the_same_cell():
    tie = run_grid(**on("Hasty", N=2, s=[1, 3, 4], episodes=6, out="tie"))
    assert tie.verdict == report("tie")["runs"][0]["recommendations"][0]
    assert tie.verdict.startswith("We cannot tell the best cell. s=4 N=2 solved")  # the cheapest

    run_grid(**on("Chance", N=1, episodes=60))
    later = run_grid(**on("Chance", N=[2, 10], episodes=60))
    (text,) = report()["runs"][0]["recommendations"]
    assert text.startswith("Use s=2 N=1.")
    assert later.verdict == f"With the other episodes in this folder:\n{text}"


@pytest.mark.unit
@pytest.mark.parametrize("count", [2, 3, 12])
def test_equal_cells_rarely_get_a_winner(count):
    run_grid(**on("Chance", N=range(1, count + 1), episodes=100, tasks="a"))
    generator = np.random.default_rng(1)
    claims = []
    with open_store(Path("run")) as store:
        store._db.create_function("coin", 0, lambda: generator.random() < 0.5)
        for _ in range(100):
            store._db.execute("UPDATE episodes SET success = coin()")
            claims.append(RunReport(store).recommendations[0].startswith("Use "))
    assert np.mean(claims) < 0.065


@pytest.mark.unit
def test_runs_are_paired_by_cell_and_by_the_name_of_the_task():
    run_grid(**on("Chance", N=[2, 10], episodes=40, tasks="b", out="one"))
    run_grid(**on("Chance", N=200, episodes=3, tasks="a", out="one"))
    run_grid(**on("Chance", N=[2, 10], episodes=30, tasks="b", out="same"))
    assert "cannot tell it from" in report("one", "same")["verdict"]

    run_grid(**on("Chance", N=[2, 3], episodes=30, tasks="b", seed=1, out="other"))
    (shared,) = report("one", "other")["paired"]
    rates = [
        np.mean([row[3] for row in stored_episodes(run) if '"N": 2,' in row[0] and row[2] < 30])
        for run in ("one", "other")
    ]
    assert (shared["s"], shared["N"], shared["episodes"]) == (2, 2, 30)
    assert shared["difference"] == pytest.approx(rates[1] - rates[0]) != 0
    assert shared["ci"][0] < shared["difference"] < shared["ci"][1]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("horizon", "s", "expected"),
    [(50, 50, [10, 25, 50]), (50, 5, [5, 25, 50]), (24, 8, [8, 12, 24]), (10, 5, [5, 10])],
)
def test_the_default_sweep_covers_a_short_s(horizon, s, expected):
    class Long(Gaussian):
        spec = dataclasses.replace(Gaussian.spec, horizon=horizon, s=s)

    assert [cell.s for cell in cells_of(Axes.parse({"N": 2}), Long())] == expected


@pytest.mark.unit
def test_a_winner_on_the_edge_is_called_so():
    options = on("Chance", N=[2, 10], episodes=100)
    note = "s=2 N=2 is on the edge of the grid, with no lower N tried"
    assert note in run_grid(**options).verdict
    assert note in run_tune(**options, budget=100).summary
    assert "edge" not in run_grid(**options | {"N": [1, 2, 10]}).verdict  # there is no N=0


def test_runs_on_a_read_only_disk_are_reported():
    run_grid(**on("Chance", N=2, episodes=3))
    with open_store(Path("run")) as store:  # as a killed command leaves it
        store._db.execute("UPDATE episodes SET success = 1")
        store._db.commit()
        shutil.copytree("run", "killed", ignore=shutil.ignore_patterns("*-shm"))
    for folder in (Path("run"), Path("killed")):
        for path in (*folder.iterdir(), folder):
            path.chmod(0o555)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    program = (
        "from vlatune.report import figures, page\n"
        "figures.svg = lambda *_, **__: ''\n"
        "page.write_report(['run'])\n"
        "page.write_report(['killed'])"
    )
    subprocess.run([*as_a_user, sys.executable, "-c", program], check=True)
    for folder in ("run", "killed"):
        found = json.loads(Path(f"reports/{folder}-report/report.json").read_text())
        assert found["runs"][0]["cells"][0]["successes"] == 6


@pytest.mark.unit
@pytest.mark.parametrize("sim", [True, False])
def test_a_reports_command_can_be_pasted(sim):
    run_grid(**on("Chance", N=2, episodes=1))
    edit(
        "UPDATE commands SET details = json_set(details, '$.options.sim', json(?))", json.dumps(sim)
    )
    _, name, *words = shlex.split(report()["runs"][0]["commands"][0]["text"])
    given = app.get_command(None, name).make_context(name, words).params
    assert (given["sim"], given["file"]) == (sim or None, None)
