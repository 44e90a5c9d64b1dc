"""ONNX against stock lerobot and against torch, at shapes that the export never saw."""

import shutil

import numpy as np
import pytest
from observations import observation

import vlatune
from vlatune.commands.export import export


@pytest.mark.parametrize("name", ["pi0 relative", "pi05 relative", "groot droid"])
def test_an_export_agrees_for_any_depth_batch_prompt_and_frame(name, checkpoint, stock, tmp_path):
    source = shutil.copytree(checkpoint(name), tmp_path / "source")
    export(str(source), tmp_path / "onnx")
    shutil.rmtree(source)
    policy, onnx = vlatune.load(checkpoint(name), "cpu"), vlatune.load(tmp_path / "onnx", "cpu")
    assert onnx.spec == policy.spec
    assert not any(
        str(checkpoint(name).parent).encode() in f.read_bytes()
        for f in (tmp_path / "onnx").rglob("*.*")
    )
    fields = observation(policy.spec.cameras, policy.spec.state_dim, (97, 61))
    obs = vlatune.Observation(**fields)
    noise = np.random.default_rng(1).standard_normal((3, 5, *policy.spec.noise_shape), np.float32)
    theirs = stock.Stock(checkpoint(name)).sample(fields, 10, noise[:, 0])
    assert np.abs(onnx.sample(obs, 10, noise=noise[:, 0]) - theirs).max() < 1e-4
    for solver_config in [(1, "euler"), (3, "heun"), (7, "midpoint")]:
        ours, torchs = (
            one.sample(obs, *solver_config, noise=noise, samples=5) for one in (onnx, policy)
        )
        assert np.abs(ours - torchs).max() < 1e-4
