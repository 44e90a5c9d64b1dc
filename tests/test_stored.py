"""What earlier versions stored must open whole. tests/fixtures/write_stored.py adds a version."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import TESTS, stored_episodes, unpack_fixtures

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


@pytest.fixture
def vla_hashes(stored):
    """Unpacks small VLA checkpoints, with a tuned run of one, and gives the hashes that they had.

    Those with a case.npz have the actions that lerobot 0.6.1, openpi or NVIDIA's own code gave.
    """
    unpack_fixtures(".", stored.absolute() / "vla.tar.xz")
    return json.loads((stored / "vla-hashes.json").read_text())


def test_a_vla_keeps_its_hash_and_its_upstreams_actions(vla_hashes):
    del vla_hashes["nvidia-droid"]  # It has since been given its past frames, and so a new hash.
    policies = {name: vlatune.load(Path(name), "cpu") for name in vla_hashes}
    assert {name: policy.checkpoint_hash() for name, policy in policies.items()} == vla_hashes
    for name in ("lerobot-0.6.1-pi05", "openpi-pi05_libero/card.toml", "nvidia-libero"):
        case = dict(np.load(Path(name.removesuffix("/card.toml"), "case.npz")))
        images = {key.split()[1]: case[key] for key in case if key.startswith("camera ")}
        obs = vlatune.Observation(case["state"], images, case["prompt"].tolist())
        actions = policies[name].sample(obs, int(case["N"]), noise=case["noise"])
        assert np.abs(actions - case["actions"])[..., : case["columns"]].max() < 5e-4


def test_a_profile_of_a_groot_that_has_since_been_given_its_past_frames_is_refused(vla_hashes):
    name = "nvidia-droid"
    Path("old.toml").write_text(f"model = '{name}'\ncheckpoint = '{vla_hashes[name]}'")
    with pytest.raises(vlatune.InputError, match=r"an earlier vlatune.*frame.*tune again"):
        deploy(ServeOptions.parse({"profile": "old.toml"}))


def test_a_vlas_run_resumes_and_its_profile_deploys(vla_hashes):
    assert deploy(ServeOptions.parse({"profile": "tuned.toml"})).setting.s == 8
    before = stored_episodes("run")
    options = {"model": "lerobot-0.6.1-pi05", "env": "arm.py:Arm", "device": "cpu", "workers": 1}
    vlatune.grid(s=4, N=2, episodes=5, out="run", **options)
    assert set(stored_episodes("run")) > set(before)
