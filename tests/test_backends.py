"""The ways to add a policy: `predict`, `draw_chunks`, a `FlowBackend`, and a model family."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import COMMAND, run_cli, run_json

import vlatune
from vlatune.models import registry
from vlatune.models.family import ModelFamily

OBS = vlatune.Observation(np.array([[100, 120, 300, 280, 1.0], [400, 60, 200, 250, 4.0]]))
APPROACH = """
import numpy as np
import vlatune

class Approach(vlatune.Backend):
    spec = vlatune.PolicySpec(horizon=12, action_dim=2, s=4, N=1, state_dim=5)

    def predict(self, obs):
        return np.linspace(obs.state[:, :2], obs.state[:, 2:4], 12, axis=1)
"""


@pytest.fixture
def approach():
    """Name a policy that has only `predict`, and moves straight from the pusher to the block."""
    Path("approach.py").write_text(APPROACH)
    return "approach.py:Approach"


@pytest.mark.unit
def test_predict_gives_the_chunk(approach):
    actions = vlatune.load(approach).sample(OBS)
    assert (actions.shape, actions.dtype) == ((2, 12, 2), np.float32)
    assert actions[:, 0].tolist() == [[100, 120], [400, 60]]
    assert actions[:, -1].tolist() == [[300, 280], [200, 250]]


@pytest.mark.parametrize(
    "knobs", [{"N": 4}, {"solver": "heun"}, {"join": "rtc", "delay": 1}, {"K": 4}], ids=str
)
def test_predict_has_no_sampling_knobs(approach, knobs):
    with pytest.raises(vlatune.InputError, match="`predict` gives one chunk in one pass"):
        vlatune.grid(model=approach, episodes=1, workers=1, **knobs)


def test_predict_sweeps_s_delay_and_join(approach):
    knobs = ["--s=2,6", "--delay=1", "--join=splice,blend"]
    options = ["--episodes=2", "--workers=1", "--no-report", "--json"]
    done = run_cli("grid", "--model", approach, *knobs, *options)
    assert done.returncode == 0, done.stderr
    cells = json.loads(done.stdout)["cells"]
    assert len(cells) == 4
    assert {(cell["s"], cell["join"]) for cell in cells} == {
        (s, join) for s in (2, 6) for join in ("splice", "blend")
    }
    assert "N = " not in done.stderr
    assert "solver = " not in done.stderr


def test_predict_is_checked_benched_tuned_and_served(approach):
    assert "Approach" in run_json("check", "--model", approach)["kind"]
    (row,) = run_json("bench", "--model", approach, "--seconds=0")["rows"]
    assert (row["N"], row["solver"]) == (None, None)
    tuned = run_json("tune", "--model", approach, "--s=2,6", "--budget=12", "--workers=1")

    options = ["--profile", tuned["profile"], "--port=0", "--groot-port=0", "--json"]
    with subprocess.Popen([*COMMAND, "serve", *options], stdout=subprocess.PIPE) as server:
        try:
            ready = json.loads(server.stdout.readline())
            with vlatune.Client(ready["openpi"], timeout_s=60) as client:
                first_action = client.step(OBS.take(np.array([0])))
        finally:
            server.terminate()
    assert first_action.tolist() == [100, 120]  # each chunk starts at the pusher


@pytest.mark.unit
def test_a_backend_with_no_method_or_a_wrong_shape_is_refused():
    class Empty(vlatune.Backend):
        spec = vlatune.PolicySpec(horizon=3, action_dim=2, s=1, N=1)

    class OneAction(Empty):
        def predict(self, obs):
            return torch.zeros(len(obs), 2)

    with pytest.raises(vlatune.InputError, match="Empty must define predict or draw_chunks"):
        vlatune.load(Empty())
    with pytest.raises(vlatune.InputError, match=r"predict must return .* \[2, 3, 2\], not \[2, 2"):
        vlatune.load(OneAction()).sample(OBS)


@pytest.mark.unit
def test_draw_chunks_gets_the_noise_and_the_solver_config():
    class Shrink(vlatune.Backend):
        spec = vlatune.PolicySpec(horizon=3, action_dim=2, s=1, N=2)

        def draw_chunks(self, obs, solver_configs, noise, rtc_target=None):
            steps = np.float32([config.N for config in solver_configs])
            actions = noise / steps[:, None, None, None]
            return vlatune.Chunks(actions, actions)

    actions = vlatune.load(Shrink()).sample(OBS, 4, noise=np.ones((2, 5, 3, 2)), samples=5)
    assert np.array_equal(actions, np.full((2, 5, 3, 2), 0.25))


class Still(vlatune.FlowBackend):
    """A flow with no velocity, so only guidance moves a chunk away from its noise."""

    spec = vlatune.PolicySpec(horizon=3, action_dim=2, s=1, N=10)

    def encode(self, obs):
        return torch.zeros(len(obs), 1)

    def velocity(self, context, x, t):
        return torch.zeros_like(x)


def steered_to(policy, target):
    """Return the actions when real-time chunking steers a chunk of zero noise toward `target`."""
    rtc_target = vlatune.RtcTarget(np.full((2, 3, 2), target, "f4"), np.ones((2, 3), "f4"))
    solver_configs = [vlatune.SolverConfig(10, "euler")] * 2
    return policy.draw_chunks(OBS, solver_configs, np.zeros((2, 1, 3, 2), "f4"), rtc_target).actions


@pytest.mark.unit
@pytest.mark.parametrize("spelling", ["normalize", "normalise"])
def test_either_spelling_inverts_decode_for_rtc(spelling):
    class Shifted(Still):
        def decode(self, context, x):
            return x + 100

    assert "rtc" in Shifted().unsupported_knobs()
    policy = type("Invertible", (Shifted,), {spelling: lambda self, _, actions: actions - 100})()
    assert "rtc" not in policy.unsupported_knobs()
    assert steered_to(policy, 101) == pytest.approx(101, abs=0.05)


@pytest.mark.unit
def test_a_helper_that_happens_to_be_called_normalize_is_left_alone():
    class WithHelper(Still):
        def normalize(self, state):
            return state / 512

    class WithDecode(WithHelper):
        def decode(self, context, x):
            return x + 100

    assert steered_to(WithHelper(), 1) == pytest.approx(1, abs=0.05)
    assert "rtc" in WithDecode().unsupported_knobs()


class Constant(vlatune.Backend):
    spec = vlatune.PolicySpec(horizon=4, action_dim=2, s=4, N=1)

    def __init__(self, action):
        self.action = action

    def predict(self, obs):
        return np.tile(self.action, (len(obs), 4, 1))


class ConstantFamily(ModelFamily):
    name = "constant policies"

    def recognizes(self, folder):
        return folder.has("constant.json")

    def load(self, folder, card, device, dtype):
        card.require_only_keys("a constant policy")
        return Constant(folder.json("constant.json")["action"])


@pytest.mark.unit
def test_one_registry_line_adds_a_family(monkeypatch):
    Path("toy").mkdir()
    Path("toy/constant.json").write_text('{"action": [3, 4]}')
    Path("card.toml").write_text("checkpoint = 'toy'\ns = 2")
    with pytest.raises(vlatune.InputError, match="not a checkpoint"):
        vlatune.load("card.toml")

    monkeypatch.setattr(registry, "FAMILIES", (*registry.FAMILIES, ConstantFamily()))
    policy = vlatune.load("card.toml")
    assert policy.sample(OBS).tolist() == [[[3, 4]] * 4] * 2
    assert policy.spec.s == 2
    assert "N" in policy.spec.fixed

    Path("toy/constant.json").rename("toy/config.json").write_text('{"type": "unknown"}')
    with pytest.raises(vlatune.InputError, match=r"vlatune runs .*constant policies"):
        vlatune.load("toy")


def test_a_small_policy_loads_no_vla_library():
    program = "import sys, vlatune; vlatune.load('pusht'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "vlatune.models.registry" in modules
    assert not {"transformers", "diffusers", "lerobot", "onnxruntime"} & set(modules)
