"""A profile deploys the cameras, the policy and the robot that it was measured with."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
from helpers import ROOT, TESTS, own, unpack_fixtures

import vlatune
from vlatune.control.profile import Profile
from vlatune.envs.real_robot import franka_env
from vlatune.report.page import write_report
from vlatune.runs.store import read_store
from vlatune.serve import robot
from vlatune.serve.deployment import deploy
from vlatune.serve.options import ServeOptions
from vlatune.serve.service import Service
from vlatune.wire import openpi

STORED = TESTS / "fixtures/stored/0.1.0"
POLICY = """
import torch
import vlatune
from vlatune.robot.franka.file import ACTIONS, GRIPPER

class Policy(vlatune.FlowBackend):
    spec = vlatune.PolicySpec(
        2, 7, s=2, N=1, cameras=("image", "hand"), state_dim=8, rate_hz=5,
        action_meaning=ACTIONS["cartesian_delta"] + GRIPPER,
    )

    def encode(self, obs):
        shades = [obs.images[name][:, 0, 0, 0] for name in self.spec.cameras]
        return torch.tensor(100.0 * shades[0] + shades[1], dtype=torch.float32)[:, None, None]

    def velocity(self, shade, x, t):
        return 0 * x

    def decode(self, shade, x):
        return shade + 0 * x
"""
ROBOT = """
model = "fr3"
rate_hz = 5
home = [0.1, 0.0, 0.0, -1.6, 0.0, 1.6, 0.8]
workspace = { low = [0.1, -0.7, 0.05], high = [0.85, 0.7, 0.9] }
actions = "cartesian_delta"
cameras = { image = { opencv = 0 }, image2 = { opencv = 1 }, hand = { opencv = 2 } }
"""
ARM = {"env": f"{TESTS / 'own_env.py'}:Arm", "workers": 1, "budget": 5}


def deployed(**options):
    return deploy(ServeOptions.parse(options))


@pytest.fixture(scope="module")
def crossed(tmp_path_factory):
    """Tuned with the environment's image2 as the policy's image, and its image as the hand."""
    folder = tmp_path_factory.mktemp("crossed")
    (folder / "seeing.py").write_text(POLICY)
    model = f"{folder}/seeing.py:Policy"
    camera = "image=image2,hand=image"
    return vlatune.tune(model=model, camera=camera, s=2, N=1, out=folder / "run", **ARM)


def seen(profile, shades, **given):
    """100 times the shade that the policy took for its image, plus that for its hand."""
    options = ServeOptions.parse({"profile": profile, **given})
    service = Service(deploy(options), options, None, None)
    message = {f"observation/{name}": np.full((8, 8, 3), v, "u1") for name, v in shades.items()}
    with contextlib.closing(service.engine):
        obs = openpi.read_stock(message | {"observation/state": np.zeros(8)}, service.parser)
        return asyncio.run(service.sample_for_stock(obs))[0, 0, 0]


def test_the_server_feeds_the_policy_the_cameras_that_were_measured(crossed):
    assert seen(crossed.profile, {"image": 1, "image2": 2, "hand": 3}) == 201
    assert seen(crossed.profile, {"image2": 2, "hand": 3}) == 203  # only ever the policy's name
    assert seen(crossed.profile, {"image": 1, "left": 4}, camera="image=left") == 401
    with pytest.raises(vlatune.InputError, match="needs the camera 'image2'"):
        seen(crossed.profile, {"image": 1, "hand": 3})
    with pytest.raises(vlatune.InputError, match="measured, which was image=image2"):
        deployed(profile=crossed.profile, camera="image=image")


def test_the_arm_feeds_the_policy_the_cameras_that_were_measured(crossed, monkeypatch):
    class ConnectingError(Exception):
        pass

    def stop_here(policy, setup, *_):
        raise ConnectingError(setup.cameras)

    monkeypatch.setattr(robot, "connect_robot", stop_here)
    monkeypatch.setattr(robot, "warm_up", lambda *_: None)
    Path("arm.toml").write_text(ROBOT)
    with pytest.raises(ConnectingError) as caught:
        robot.drive(
            ServeOptions.parse({"profile": crossed.profile, "robot": "arm.toml", "sim": True})
        )
    assert caught.value.args == ({"image": "image2", "hand": "image"},)


def test_the_run_and_the_profile_hold_one_fingerprint(crossed, monkeypatch, caplog):
    written = tomllib.loads(crossed.profile.read_text())["fingerprint"]
    with read_store(crossed.run) as store:
        assert store.fact("fingerprint") == written
    assert (written["frame_size"], written["actions"]["horizon"]) == ([48, 64], 2)
    monkeypatch.setattr("vlatune.backends.base.cpu_name", lambda: "a newer one")
    deployed(profile=crossed.profile)
    assert f"measured on {written['hardware']}, and this is a newer one" in caplog.text


@pytest.fixture(scope="module")
def tuned_card(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vla")
    unpack_fixtures(folder, STORED / "vla.tar.xz")
    card = folder / "openpi-pi05_libero/card.toml"
    values = tomllib.loads(card.read_text()) | {"action_kind": "delta"}
    card.write_text(tomli_w.dumps(values))
    options = {"model": card, "device": "cpu", "s": 5, "N": 1, "delay": 0, "out": folder / "new"}
    return card, vlatune.tune(**options, **ARM).profile


def swap_cameras(card):
    slots = card["cameras"]
    card["cameras"] = dict(zip(slots, reversed(slots.values()), strict=True))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (swap_cameras, "camera order was"),
        (lambda card: card["openpi"].update(horizon=7), "horizon was .* and is now 7"),
        (lambda card: card["openpi"].update(max_tokens=99), "preprocessing's prompt was"),
        (lambda card: card.update(action_kind="position"), 'action_kind was "delta"'),
        (lambda card: card.update(description="reworded", s=2), None),
    ],
)
def test_a_card_that_was_edited_after_tuning_is_refused(tuned_card, edit, cause):
    card, profile = tuned_card
    edit(values := tomllib.loads(card.read_text()))
    (edited := card.with_name("edited.toml")).write_text(tomli_w.dumps(values))
    with pytest.raises(vlatune.InputError, match=cause) if cause else contextlib.nullcontext():
        deployed(profile=profile, model=edited, device="cpu")


def test_a_profile_is_refused_on_a_robot_that_moves_otherwise():
    text = (ROOT / "robots/franka-reach.toml").read_text()
    options = {"model": "franka-reach", "tasks": "free", "s": 8, "N": 2, "workers": 1}
    profile = vlatune.tune(**options, budget=5).profile

    def on(text):
        Path("arm.toml").write_text(text)
        return deploy(ServeOptions.parse({"profile": profile}), franka_env("arm.toml", True))

    on(text.replace("trial_s = 20", 'trial_s = 5\naddress = "127.0.0.1"'))
    with pytest.raises(vlatune.InputError, match=r"robot's speed was 0\.25 and is now 0\.9"):
        on(text + "speed = 0.9")


def test_serve_takes_the_kind_of_action_unless_a_profile_has_another():
    options = {"model": own("Gaussian"), "rate": 10, "action_kind": "delta"}
    assert deployed(**options, delay=1, join="wait").policy.spec.action_kind == "delta"
    Path("tuned.toml").write_text('action_kind = "position"')
    with pytest.raises(vlatune.InputError, match="measured with position actions"):
        deployed(**options, profile="tuned.toml")


def test_a_selector_is_never_taken_for_a_folder_beside_the_profile():
    Path("run/medoid").mkdir(parents=True)
    Path("run/mine.py").touch()
    Path("run/tuned.toml").write_text('select = "medoid"\ncorrect = "mine.py:fix"')
    profile = Profile.read(Path("run/tuned.toml"))
    assert (profile.select, profile.correct) == ("medoid", f"{Path.cwd()}/run/mine.py:fix")


def test_a_password_that_an_older_version_stored_reaches_no_report():
    run = shutil.copytree(STORED / "run", Path("run"))
    address = "ws://me:hunter2@127.0.0.1:1"
    with contextlib.closing(sqlite3.connect(run / "run.sqlite")) as database, database:
        query = "UPDATE facts SET value = json_set(value, '$.model', ?) WHERE name = 'about'"
        database.execute(query, [address])
        query = "UPDATE commands SET details = json_set(details, '$.options.model', ?)"
        database.execute(query, [address])
    found = write_report([run], "report")
    assert found["runs"][0]["model"] == "ws://127.0.0.1:1"
    written = [file.read_text() for file in Path("report").iterdir()]
    assert not any("hunter2" in text for text in (json.dumps(found), *written))
