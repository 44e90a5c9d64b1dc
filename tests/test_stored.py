"""What earlier versions stored must open whole. tests/fixtures/write_stored.py adds a version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS

import vlatune
from vlatune.report.page import write_report
from vlatune.serve.deployment import deploy
from vlatune.serve.options import ServeOptions


@pytest.fixture(params=sorted((TESTS / "fixtures/stored").iterdir()), ids=lambda path: path.name)
def stored(request):
    return shutil.copytree(request.param, Path("stored"))


def test_a_run_gives_the_figures_that_it_gave(stored):
    expected = json.loads((stored / "expected.json").read_text())
    (run,) = json.loads(json.dumps(write_report([stored / "run"])["runs"]))
    assert run["tune"]["chosen"] == expected["chosen"]
    for cell, then in zip(run["cells"], expected["cells"], strict=True):
        for key, value in then.items():
            assert cell[key] == (value if key in ("tasks", "counts") else pytest.approx(value)), key


def test_a_profile_deploys_its_setting_on_its_checkpoint(stored):
    deployment = deploy(ServeOptions.parse({"profile": stored / "tuned.toml"}))
    chosen = json.loads((stored / "expected.json").read_text())["chosen"]
    assert chosen.items() <= deployment.setting.knobs().items()


@pytest.mark.parametrize("name", ["policy", "export", "export-pi05"])
def test_a_policy_gives_the_actions_that_it_gave(stored, name):
    then = dict(np.load(stored / f"{name}.npz"))
    obs = vlatune.Observation.from_arrays(then)
    actions = vlatune.load(stored / name, "cpu").sample(obs, 3, noise=then["noise"])
    np.testing.assert_allclose(actions, then["actions"], rtol=1e-4, atol=1e-4)
