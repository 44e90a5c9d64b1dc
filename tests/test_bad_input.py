import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import LINE, ROOT, TESTS, own, run_cli, run_grid

import vlatune
from vlatune.config import shipped_files
from vlatune.sweep.options import GridOptions

REFUSED = [
    ({"s": "2,25"}, "s=25 is longer than .* H=24 .* from 1 to 24"),
    ({"s": 0}, "s: 0 is outside"),
    ({"s": "2.5"}, "not a whole number"),
    ({"s": " , "}, "give from 1"),
    ({"N": 0}, "N: 0 is outside .* from 1 to 1,000"),
    ({"N": 1001}, "from 1 to 1,000"),
    ({"N": True}, "not a whole number"),
    ({"solver": "huen"}, "Did you mean 'heun'"),
    ({"noise": "frozn"}, "Did you mean 'frozen'"),
    ({"noise": "scaled"}, "as in scaled:0.5"),
    ({"noise": "scaled:nan"}, "as in scaled:0.5"),
    ({"model": "pushtt"}, "Did you mean 'pusht'"),
    ({"model": "."}, "not a checkpoint"),
    ({"model": "absent.py:Policy"}, "no file absent.py"),
    ({"model": own("Gausian")}, "Did you mean 'Gaussian'"),
    ({"model": str(TESTS / "own_policies.py")}, "Name the class"),
    ({"model": LINE}, "subclass of vlatune.Backend"),
    ({"model": own("Tunable")}, r"KeyError: 'MEAN' \(.*own_policies.py, line"),
    ({"model": own("Gaussian")}, "action size is 1 and the environment's is 2"),
    ({"model": own("Velocities")}, "action meaning is 'velocity'"),
    ({"model": own("WrongCamera")}, "camera 'wrist' and the environment has image"),
    ({"model": own("Gaussian"), "env": LINE, "dtype": "bf16"}, "runs in fp32"),
    ({"env": LINE}, "state size is 5"),
    ({"env": "push-t"}, "Did you mean 'pusht'"),
    ({"tasks": "3"}, "Unknown task '3'"),
    ({"device": "cuda:99"}, "no device 'cuda:99'"),
    ({"episode": 5}, "Did you mean 'episodes'"),
    ({"episodes": 10**9}, "from 1 to 1,000,000"),
    ({"episodes": 10**6}, "6,000,000 episodes, over the limit of 2,000,000"),
    ({"s": range(1, 25), "N": range(1, 1001)}, "limit of 1,000 cells"),
    ({"workers": 0}, "workers: 0 is outside"),
    ({"out": "/dev/null/run"}, "Cannot write to the folder"),
    ({"file": "pusht-s-by-m"}, "Did you mean 'pusht-s-by-n'"),
]


@pytest.mark.unit
@pytest.mark.parametrize(("options", "message"), REFUSED)
def test_bad_input_is_refused_before_anything_is_written(options, message):
    with pytest.raises(vlatune.InputError, match=message):
        run_grid(**options)
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--s", "25"], "from 1 to 24"),
        (["--N", "-1"], "from 1 to 1,000"),
        (["--episode", "5"], "--episodes"),
        (["--model", own("WrongState"), "--env", LINE], r"does not run on .*own_policies.py, line"),
    ],
)
def test_the_command_exits_2_with_no_traceback(arguments, message):
    done = run_cli("grid", "--json", *arguments, NO_COLOR="1", TERM="dumb")
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(message, done.stderr)
    assert "Traceback" not in done.stderr


@pytest.mark.unit
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"solvers = ['euler']", "grid.toml: Unknown key 'solvers'. Did you mean 'solver'"),
        (b"n = [2]", "Did you mean 'N'"),
        (b"N = [0]", "grid.toml: N: 0 is outside"),
        (b"solver = euler", "not valid TOML.*line 1"),
        ("s = 2\nN =\xa02".encode(), r"line 2.*'N =\\xa02'"),
        (b"# nothing yet", "has no keys"),
        (b"model = ''", "model is empty"),
        ("s = [2]".encode("utf-16"), "Save it as UTF-8"),
        (b"#" * 1_000_001, "limit of 1 MB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_grid_file_is_named_with_the_cause(content, message):
    Path("grid.toml").write_bytes(content)
    with pytest.raises(vlatune.InputError, match=message):
        run_grid("grid.toml")


@pytest.mark.unit
def test_a_grid_file_as_people_save_it():
    Path("größe").mkdir()
    Path("größe/mine.py").touch()
    text = (
        '\ufeffmodel = "mine.py:P"\r\ns = "2, 24,"\r\nN = 4\r\nsolver = [" Heun"]\r\nseed = 3\r\n'
    )
    Path("größe/my grid.toml").write_bytes(text.encode())
    options = GridOptions.gather("größe/my grid.toml", {"seed": "5", "N": None})
    assert (options.s, options.N, options.solver, options.seed) == ((2, 24), (4,), ("heun",), 5)
    assert options.model == "größe/mine.py:P"


@pytest.mark.unit
def test_shipped_grids_are_found_from_any_folder():
    for name in shipped_files("grids"):
        assert GridOptions.gather(name, {}) == GridOptions.gather(f"grids/{name}.toml", {})
    assert GridOptions.gather("pusht-s-by-n", {}).episodes == 1000


@pytest.mark.unit
def test_a_card_overrides_its_checkpoint_and_refuses_unknown_keys():
    shutil.copytree(ROOT / "backends/pusht", "cards/weights")
    card = Path("cards/mine.toml")
    card.write_text('checkpoint = "weights"\ns = 4')
    assert vlatune.load(card).spec.s == 4
    card.write_text('checkpoint = "weights"\nrate = 4')
    with pytest.raises(vlatune.InputError, match="Did you mean 'rate_hz'"):
        vlatune.load(card)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-100], "Cannot load"),
        ("model.safetensors", lambda data: data.replace(b"output.bias", b"output.bia5"), "Missing"),
        ("policy.json", lambda data: data.replace(b'"width": 256', b'"width": 128'), "mismatch"),
        ("policy.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "format 2"),
        ("policy.json", lambda data: data[:50], "Cannot read"),
    ],
)
def test_a_damaged_checkpoint_never_runs(name, damage, message):
    file = shutil.copytree(ROOT / "backends/pusht", Path("copy")) / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.load("copy")


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "vlatune", "grid", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "matplotlib", "scipy", "mujoco"}
