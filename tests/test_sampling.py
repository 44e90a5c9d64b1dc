import dataclasses

import numpy as np
import pytest
import torch
from helpers import own
from own_policies import Gaussian

import vlatune
from vlatune.control.setting import Setting
from vlatune.flow.solvers import SolverConfig
from vlatune.sweep.probe import _spread

STATES = np.array([[100, 120, 300, 280, 1.0], [400, 60, 200, 250, 4.0], [250, 400, 260, 250, 0.7]])
OBS = vlatune.Observation(state=STATES)
NOISE = np.random.default_rng(0).standard_normal((3, 5, 24, 2))


@pytest.fixture(scope="module")
def policy():
    return vlatune.load("pusht", device="cpu")


def test_shapes_and_types(policy):
    actions = policy.sample(OBS, N=2, solver="euler")
    assert (actions.shape, actions.dtype) == ((3, 24, 2), np.float32)
    assert policy.sample(OBS, 2, "Heun", samples=1).shape == (3, 1, 24, 2)
    assert not np.array_equal(actions, policy.sample(OBS, 2))


def test_given_noise_decides_the_chunk_and_is_left_alone(policy):
    noise = torch.tensor(NOISE[:, 0], dtype=torch.float32)
    from_tensor = policy.sample(OBS, 4, noise=noise)
    assert np.array_equal(from_tensor, policy.sample(OBS, 4, noise=NOISE[:, 0]))
    assert np.array_equal(noise, np.float32(NOISE[:, 0]))


def test_samples_share_one_encoding_and_equal_separate_calls(policy, monkeypatch):
    separate = np.stack([policy.sample(OBS, 4, noise=NOISE[:, k]) for k in range(5)], axis=1)
    encoded, encode = [], policy.encode
    monkeypatch.setattr(policy, "encode", lambda obs: encoded.append(len(obs)) or encode(obs))
    together = policy.sample(OBS, 4, noise=NOISE, samples=5)
    assert encoded == [3]
    np.testing.assert_allclose(together, separate, atol=1e-2)


def test_rows_at_different_depths_share_a_call(policy):
    solver_configs = [SolverConfig(2, "euler"), SolverConfig(3, "heun"), SolverConfig(2, "euler")]
    mixed = policy.draw_chunks(OBS, solver_configs, np.float32(NOISE[:, :1])).actions[:, 0]
    for row, solver_config in enumerate(solver_configs):
        alone = policy.sample(OBS, *solver_config, noise=NOISE[:, 0])[row]
        np.testing.assert_allclose(mixed[row], alone, atol=1e-2)


def test_bf16_stays_within_a_few_pixels(policy):
    coarse = vlatune.load("pusht", dtype="BF16").sample(OBS, 4, noise=NOISE[:, 0])
    assert 0 < np.abs(coarse - policy.sample(OBS, 4, noise=NOISE[:, 0])).mean() < 2


def test_a_users_class_loads_from_a_file_or_a_module():
    for name in (own("Gaussian"), "own_policies:Gaussian"):
        assert vlatune.load(name).sample(OBS, 1) == pytest.approx(np.full((3, 4, 1), 0.3), abs=1e-6)


def test_spread_is_the_gaussian_radius_without_the_gripper():
    policy = Gaussian()
    policy.spec = dataclasses.replace(policy.spec, horizon=50, action_dim=3, gripper=(2,))
    deep, shallow = (_spread(policy, OBS, Setting(1, N)) for N in (10, 2))
    # The norm of 100 normal numbers, which are centred over the draws.
    assert deep == pytest.approx(0.5 * 0.86157 * 99.5**0.5, rel=0.02)
    assert shallow / deep == pytest.approx(0.4 / 0.86157, rel=1e-4)
    assert _spread(policy, OBS, Setting(1, 10, noise="scaled:0.5")) == pytest.approx(
        deep / 2, rel=1e-4
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"N": 0}, "from 1 to 1000"),
        ({"N": 2.5}, "whole number"),
        ({"solver": "eulr"}, "Did you mean 'euler'"),
        ({"samples": 0}, "samples must be"),
        ({"noise": np.zeros((24, 2))}, r"shape \[3, 24, 2\]"),
        ({"noise": np.full((3, 24, 2), np.nan)}, "NaN"),
        ({"obs": vlatune.Observation(state=np.zeros((1, 4)))}, "state of 5 numbers"),
        ({"obs": STATES}, "must be a vlatune.Observation"),
    ],
)
def test_bad_calls_are_refused(policy, arguments, message):
    with pytest.raises(vlatune.InputError, match=message):
        policy.sample(**{"obs": OBS, **arguments})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"state": np.zeros(5)}, r"state\[None\]"),
        ({"state": [[np.nan]]}, "NaN"),
        ({"images": {"image": np.zeros((3, 8, 8, 3))}}, "uint8"),
        ({"images": {"image": np.zeros((3, 3, 8, 8), np.uint8)}}, r"\[3, H, W, 3\]"),
        ({"prompt": "one"}, "list of 3 strings"),
    ],
)
def test_bad_observations_are_refused(fields, message):
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.Observation(**{"state": STATES, **fields})


def test_a_missing_camera_is_never_masked():
    obs = vlatune.Observation(STATES, {"imgae": np.zeros((3, 96, 96, 3), np.uint8)})
    with pytest.raises(vlatune.InputError, match=r"needs the camera 'image'.*imgae"):
        vlatune.load(own("Seeing")).sample(obs)


def test_a_velocity_that_would_broadcast_is_refused():
    class Narrow(Gaussian):
        def velocity(self, context, x, t):
            return x[:, :1]

    with pytest.raises(vlatune.InputError, match=r"velocity must return .* \[3, 4, 1\]"):
        Narrow().sample(OBS)


def test_an_error_in_forming_a_shared_batch_reaches_the_worker(monkeypatch):
    from vlatune.backends import batching
    from vlatune.control.requests import dummy_request
    from vlatune.control.setting import BatchKey
    from vlatune.flow.solvers import SolverConfig

    policy = vlatune.load("pusht", "cpu")
    policy.batch = 4
    request = dummy_request(BatchKey(SolverConfig(1, "euler")), policy.example(), policy.spec)
    monkeypatch.setattr(batching, "pop_batch", lambda *_: 1 / 0)
    with batching.open_batcher(policy) as batcher, pytest.raises(ZeroDivisionError):
        batcher.answer([request])
