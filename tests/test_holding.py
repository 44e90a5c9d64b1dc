"""A robot that waits for a chunk keeps its grip, and a client keeps to its profile's rate."""

import contextlib
import sqlite3
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import LINE, run_grid
from test_scheduler import run

import vlatune
from vlatune.control.setting import Setting
from vlatune.wire import openpi

WAITING = Setting(2, 1, delay=1, join="wait")
ENDS_IN_GRIPPER = "change in x and y, then gripper (0 open, 1 closed)"
TWO_ARMS = "left arm, left gripper, right arm, right gripper"


def delta(**facts):
    return vlatune.PolicySpec(4, 3, 2, 1, action_kind="delta", **facts)


@pytest.fixture
def connect(monkeypatch):
    """A `Client` of a server that says this of itself, and whose actions are all 1."""

    def connect(spec, setting=WAITING, **arguments):
        about = {"version": openpi.VERSION, "is_pinned": True, "latency_ms": 1}
        about |= {"spec": openpi.write_spec(spec), "setting": setting.stored()}
        link = SimpleNamespace(metadata={openpi.EXTENSION_KEY: about}, close=lambda: None)
        link.ask = lambda *_: {"actions": np.ones((1, 1, 4, 3), np.float32)}
        monkeypatch.setattr("vlatune.client.Websocket", lambda *_: link)
        return vlatune.Client(timeout_s=60, **arguments)

    return connect


@pytest.mark.unit
@pytest.mark.parametrize(
    ("facts", "arguments", "held"),
    [
        ({"gripper": (0,)}, {}, [1, 0, 0]),
        ({"action_meaning": ENDS_IN_GRIPPER}, {}, [0, 0, 1]),
        ({"action_meaning": "3 joint velocities"}, {}, [0, 0, 0]),
        ({}, {"gripper": [1]}, [0, 1, 0]),
        ({"action_meaning": "velocity of the gripper"}, {"gripper": []}, [0, 0, 0]),
    ],
)
def test_a_waiting_client_zeroes_all_but_the_gripper(facts, arguments, held, connect):
    with connect(delta(**facts), **arguments) as client:
        actions = [client.step(vlatune.Observation([[0]])).tolist() for _ in range(3)]
    assert actions == [[1, 1, 1], [1, 1, 1], held]


@pytest.mark.unit
@pytest.mark.parametrize("meaning", [None, "dx, dy, grip force", TWO_ARMS])
def test_a_client_that_might_have_to_wait_must_know_where_the_gripper_is(meaning, connect):
    with pytest.raises(vlatune.InputError, match="State `gripper`"):
        connect(delta(action_meaning=meaning))
    connect(delta(action_meaning=meaning), Setting(2, 1)).close()


@pytest.mark.unit
@pytest.mark.parametrize("gripper", [2, "2", [], [1]])
def test_a_client_cannot_contradict_the_servers_gripper(gripper, connect):
    with pytest.raises(vlatune.InputError, match="gripper="):
        connect(delta(gripper=(2,)), gripper=gripper)


@pytest.mark.unit
def test_a_sweep_keeps_the_grip_that_only_the_actions_meaning_names():
    def ones(*_):
        return np.ones((1, 4, 3), np.float32)

    actions, _ = run(WAITING, 3, delta(action_meaning=ENDS_IN_GRIPPER), ones)
    assert actions[2].tolist() == [0, 0, 1]
    with pytest.raises(vlatune.InputError, match="State `gripper`"):
        run(WAITING, 3, delta(action_meaning=TWO_ARMS), ones)


@pytest.mark.unit
def test_a_client_is_refused_a_rate_other_than_the_profiles(connect):
    spec = delta(gripper=(2,), rate_hz=1)
    with pytest.raises(vlatune.InputError, match="profile is for 1 Hz, and rate_hz is 50"):
        connect(spec, rate_hz=50)
    connect(spec, rate_hz=1).close()


class Gripping(vlatune.FlowBackend):
    spec = vlatune.PolicySpec(4, 1, 2, 1, action_kind="delta", action_meaning="gripper")

    def encode(self, obs):
        return torch.tensor(obs.state)

    def velocity(self, context, x, t):
        return x


@pytest.mark.parametrize("delay", [0, 1])
def test_an_older_run_whose_gripper_was_zeroed_is_not_resumed(delay):
    options = {"env": LINE, "s": 2, "N": 1, "delay": delay, "join": "wait", "workers": 1}
    folder = run_grid(model=Gripping(), episodes=1, **options).run
    with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as database, database:
        database.execute("DELETE FROM facts WHERE name = 'fingerprint'")  # as 0.1.0 left it
    refusal = pytest.raises(vlatune.InputError, match="gripper was sent zeros")
    with refusal if delay else contextlib.nullcontext():
        assert run_grid(model=Gripping(), episodes=2, **options).cells[0].episodes == 4
