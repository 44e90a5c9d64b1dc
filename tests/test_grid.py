"""What a grid reports, and what its store keeps."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    LINE,
    ROOT,
    own,
    run_cli,
    run_grid,
    run_json,
    stored_episodes,
    wait_for,
)
from own_policies import Gaussian, Large, Seeing

import vlatune
from vlatune.runs.store import open_store
from vlatune.sweep.forecast import format_duration
from vlatune.sweep.options import GridOptions


def line_grid(model="Gaussian", **options):
    return run_grid(model=own(model), env=LINE, **{"s": 2, "N": 2, **options})


def query(folder, sql):
    with closing(sqlite3.connect(Path(folder, "run.sqlite"))) as database, database:
        return database.execute(sql).fetchall()


def test_the_bare_command_sweeps_the_recipe_and_prints_a_table():
    done = run_cli("grid")
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines() if "% " in line and "." in line][:6]
    assert [row[:2] for row in rows] == [[s, N] for s in ("8", "12", "24") for N in ("2", "10")]
    assert "100 episodes per cell" in done.stdout
    assert "Interaction (s 8 to 24, N 10 to 2)" in done.stdout
    assert "s = 8, 12, 24 (the default, H/2 and H)" in done.stderr
    assert "600 episodes to run" in done.stderr.partition("Expected time: ")[0]
    assert "600/600 episodes" in done.stderr.partition("Expected time: ")[2]
    assert len(list(Path("reports").glob("pusht_pusht_*/run.sqlite"))) == 1
    assert "s=8 N=2" in next(Path("reports").glob("*/report.html")).read_text()


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_json_is_alone_on_standard_output():
    options = ["--s", "1, 4", "--N", "10,2,2", "--solver", "Euler,HEUN", "--noise", "scaled:.50"]
    result = run_json("grid", "--model", own("Chatty"), "--env", LINE, *options)
    assert len(result["cells"]) == 8
    for cell in result["cells"]:
        assert (cell["episodes"], cell["noise"]) == (12, "scaled:0.5")
        assert cell["success_ci"][0] <= cell["success"] == cell["successes"] / 12
        assert cell["ms_per_step"] == pytest.approx(cell["latency_ms"] / cell["s"])
        assert cell["nfe_per_step"] == cell["N"] * (1 + (cell["solver"] == "heun")) / cell["s"]
    euler = {(cell["s"], cell["N"]): cell for cell in result["cells"] if cell["solver"] == "euler"}
    assert euler[1, 2]["spread"] / euler[4, 10]["spread"] == pytest.approx(0.4 / 0.86157, rel=1e-4)
    rate = {corner: cell["success"] for corner, cell in euler.items()}
    expected = rate[4, 2] - rate[4, 10] - rate[1, 2] + rate[1, 10]
    assert result["interaction"]["estimate"] == pytest.approx(expected)


def test_the_shipped_policy_solves_push_t():
    (cell,) = run_grid(s=8, N=10, episodes=200).cells
    assert cell.reward > 0.95
    assert (ROOT / "backends/pusht/model.safetensors").stat().st_size < 5e6


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_each_knob_reaches_the_executed_actions():
    result = line_grid(s=[1, 3], N=[1, 10], noise=["fresh", "frozen", "scaled:0.5"], tasks=1)
    actions = {
        tuple(json.loads(row[0]).values()): np.frombuffer(row[7], "<f4")[:3] - 0.3
        for row in stored_episodes(result.run)
        if row[1:3] == ("far", 0)
    }
    fresh = actions[1, 10, "euler", "fresh"]
    assert actions[1, 1, "euler", "fresh"] == pytest.approx([0, 0, 0], abs=1e-6)
    assert len(set(fresh)) == 3
    assert actions[1, 10, "euler", "frozen"] == pytest.approx([fresh[0]] * 3)
    assert actions[1, 10, "euler", "scaled:0.5"] == pytest.approx(fresh / 2, abs=1e-6)
    assert (actions[3, 10, "euler", "fresh"] == fresh).tolist() == [True, False, False]


def test_a_policy_gets_each_rows_own_image_and_the_prompt():
    prompts, agent_colours = set(), set()

    class Watching(Seeing):
        def encode(self, obs):
            prompts.update(obs.prompt)
            x, y = (obs.state[:, :2] * 96 / 512).astype(int).T
            agent_colours.update(obs.images["image"][np.arange(len(obs)), y, x, 0].tolist())
            return super().encode(obs)

    run_grid(model=Watching(), s=8, N=2, episodes=3, prompt="push the T")
    assert prompts == {"push the T"}
    assert agent_colours == {78}  # the red part of its blue


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_a_large_policy_shares_batches_between_depths_and_gives_the_same_episodes():
    options = {"s": [1, 4], "N": [2, 5], "workers": 3}
    shared, padded = line_grid("Large", **options), line_grid(**options)
    pairs = list(zip(stored_episodes(shared.run), stored_episodes(padded.run), strict=True))
    assert len(pairs) == 48
    for ours, theirs in pairs:
        assert np.frombuffer(ours[7], "<f4") == pytest.approx(np.frombuffer(theirs[7], "<f4"))


def test_other_simulators_step_while_the_policy_computes():
    class Slow(Large):
        def encode(self, obs):
            if Path("sweeping").exists():
                Path("computing").touch()
                wait_for(Path("stepped").exists)
            return super().encode(obs)

    env, options = LINE.replace(":Line", ":Gated"), {"s": 4, "N": 2, "episodes": 2, "workers": 2}
    run_grid(model=Slow(), env=env, progress=lambda _: Path("sweeping").touch(), **options)
    assert Path("stepped").exists()


@pytest.mark.unit
def test_the_expected_time_is_rounded_for_people():
    words = [format_duration(seconds) for seconds in (59, 1800, 90_000)]
    assert words == ["under a minute", "about 30 minutes", "about 25 hours"]


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_more_episodes_and_cells_reuse_what_is_stored():
    first = line_grid(episodes=3)
    wider = line_grid(episodes=5, N=[2, 4])
    assert wider.run == first.run
    by_command = "SELECT command, count(*) FROM episodes GROUP BY command"
    assert query(wider.run, by_command) == [(1, 6), (2, 14)]
    at_once = line_grid(episodes=5, N=[2, 4], out="at once")
    assert stored_episodes(wider.run) == stored_episodes(at_once.run)

    fewer = line_grid(episodes=3)
    assert query(wider.run, by_command) == [(1, 6), (2, 14)]
    assert (fewer.cells[0].episodes, fewer.cells[0].reward) == (6, first.cells[0].reward)


def test_the_store_holds_versions_and_hashes():
    run = run_grid(s=24, N=1, episodes=1).run
    protocol = json.loads(query(run, "SELECT value FROM facts WHERE name = 'protocol'")[0][0])
    details = json.loads(query(run, "SELECT details FROM commands")[0][0])
    assert (len(protocol["checkpoint"]), protocol["gym-pusht"]) == (64, "0.1.8")
    assert details["numpy"] == np.__version__
    assert query(run, "PRAGMA user_version") == [(1,)]


@pytest.mark.unit
@pytest.mark.parametrize(
    ("change", "cause"),
    [({"seed": 1}, "seed was 0"), ({"prompt": "x"}, "prompt"), ({"model": "Large"}, "checkpoint")],
)
@pytest.mark.usefixtures("in_process_workers")
def test_another_protocol_is_never_pooled(change, cause):
    run = line_grid().run
    before = stored_episodes(run)
    with pytest.raises(vlatune.InputError, match=cause):
        line_grid(out=run, **change)
    assert line_grid(**change).run != run
    assert stored_episodes(run) == before


def test_changed_weights_are_never_pooled():
    shutil.copytree(ROOT / "backends/pusht", "copy")
    options = {"s": 24, "N": 1, "episodes": 1, "out": "run"}
    run_grid(**options)
    run_grid(model="copy", **options)  # the same weights under another name
    weights = Path("copy/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(vlatune.InputError, match="checkpoint was"):
        run_grid(model="copy", **options)


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_a_change_that_no_hash_sees_is_never_pooled(monkeypatch):
    monkeypatch.setenv("MEAN", "0.3")
    line_grid("Tunable")
    monkeypatch.setenv("MEAN", "0.301")
    with pytest.raises(vlatune.InputError, match="other actions for the same observations"):
        line_grid("Tunable")


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_a_policy_whose_rows_affect_each_other_is_refused():
    with pytest.raises(vlatune.InputError, match="eval mode"):
        line_grid("StillTraining")


@pytest.mark.unit
def test_the_hash_of_a_users_class_covers_its_tensors():
    first, second = Gaussian(), Gaussian()
    first.tables, second.tables = {"a": [np.zeros(3)]}, {"a": [np.zeros(3)]}
    assert first.checkpoint_hash() == second.checkpoint_hash()
    second.tables["a"][0][1] = 1
    assert first.checkpoint_hash() != second.checkpoint_hash()


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_a_run_that_never_got_an_episode_does_not_block_its_folder():
    with pytest.raises(vlatune.InputError):
        line_grid("WrongState", out="run")
    assert line_grid(out="run").cells[0].episodes == 12


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_two_commands_cannot_write_one_run():
    with open_store(Path("run")), pytest.raises(vlatune.InputError, match="Another command"):
        line_grid(out="run")


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_a_newer_or_foreign_store_is_left_alone():
    store = line_grid(out="run").run / "run.sqlite"
    for damage, cause in [
        (lambda: query("run", "PRAGMA user_version = 99"), "format 99"),
        (lambda: query("run", "PRAGMA application_id = 1"), "not a vlatune run"),
        (lambda: store.write_text("notes"), "not a database"),
    ]:
        damage()
        before = store.read_bytes()
        with pytest.raises(vlatune.InputError, match=cause):
            line_grid(out="run")
        assert store.read_bytes() == before


def test_check_tries_the_default_policy_and_its_simulator():
    found = run_json("check")
    assert (found["H"], found["s"]) == ("24, from policy.json", "8, from the card")
    assert "target position of the agent" in found["actions"]
    assert "gym-pusht 0.1.8" in found["simulator"]


@pytest.mark.unit
@pytest.mark.usefixtures("in_process_workers")
def test_each_task_has_its_successes_and_their_steps():
    result = line_grid(N=[1, 2])
    shallow, deep = result.cells
    assert shallow.tasks[1].steps_to_success is None  # 12 steps of 0.3 fall short of the far goal
    rows = [row for row in stored_episodes(result.run) if json.loads(row[0])["N"] == 2]
    for task, name in zip(deep.tasks, ["near", "far"], strict=True):
        steps = [row[5] for row in rows if row[1] == name and row[3]]
        assert (task.task, task.episodes, task.successes) == (name, 6, len(steps))
        assert task.steps_to_success == pytest.approx(np.mean(steps))


def test_a_change_to_a_module_that_an_environment_imports_is_never_pooled():
    Path("wrapper.py").write_text("from physics import Line\nclass Mine(Line): pass")
    physics = Path(shutil.copy(LINE.removesuffix(":Line"), "physics.py"))
    options = [
        "--model",
        own("Gaussian"),
        "--env",
        "wrapper.py:Mine",
        "--episodes",
        1,
        "--out",
        "run",
    ]
    run_json("grid", *options)
    physics.write_text(physics.read_text().replace("self.x > 3", "self.x > 2.5"))
    done = run_cli("grid", *options)
    assert (done.returncode, "env was 'Mine" in done.stderr) == (2, True)


@pytest.mark.unit
def test_a_folder_named_like_a_shipped_card_is_reached_by_its_path():
    manifest = shutil.copytree(ROOT / "backends/pusht", Path("pusht")) / "policy.json"
    manifest.write_text(manifest.read_text().replace('"s": 8', '"s": 3'))
    Path("grid.toml").write_text('model = "./pusht"')
    names = ["pusht", Path("pusht"), GridOptions.gather("grid.toml", {}).model]
    names.append(GridOptions.gather(None, {"model": Path("./pusht")}).model)
    assert [vlatune.load(name).spec.s for name in names] == [8, 3, 3, 3]
