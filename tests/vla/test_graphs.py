"""The bookkeeping around CUDA graphs, and the choices that depend on the card, on a CPU."""

import contextlib
import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from observations import observation

import vlatune
from vlatune.backends import gpu_memory
from vlatune.backends.placement import vla_dtype
from vlatune.models.pytrees import flatten
from vlatune.models.vla.acceleration import use_graphs
from vlatune.models.vla.cuda_graphs import CudaGraphRunner
from vlatune.ops.float8 import FLOAT8
from vlatune.workers import executor


class CpuPool:
    """As with a real graph, a replay reads and writes the very tensors that its capture did."""

    exclusive = contextlib.nullcontext
    captures = 0

    def capture(self, run):
        self.captures += 1
        outputs = run()

        def replay():
            for kept, fresh in zip(flatten(outputs)[0], flatten(run())[0], strict=True):
                kept.copy_(fresh)

        return replay, outputs


def test_a_result_outlives_the_next_call_and_shapes_share_their_inputs():
    pool = CpuPool()
    scaled = CudaGraphRunner(lambda x, by: x * by, pool, lambda x: len(x) < 9, max_graphs=3)
    by = torch.tensor([2.0])
    sizes = [9, 4, 3, 4, 8, 4, 3, 2]
    inputs = [torch.randn(size) for size in sizes]
    results = [scaled(x, by=by) for x in inputs]
    assert all(torch.equal(result, 2 * x) for result, x in zip(results, inputs, strict=True))
    assert pool.captures == 3  # 4, 3 and 8


@pytest.mark.parametrize("name", ["pi05 relative", "groot libero"])
def test_no_prompt_state_depth_or_solver_captures_after_warm_up(name, checkpoint, monkeypatch):
    monkeypatch.setattr("vlatune.models.vla.backend.WARM_PROMPT_WORDS", range(0, 72, 4))
    direct = vlatune.load(checkpoint(name), "cpu")
    policy = vlatune.load(checkpoint(name), "cpu")
    use_graphs(policy, pool := CpuPool())
    policy.warm_up(policy.example(size=(64, 64)), samples=2)
    warm = pool.captures
    fields = observation(policy.spec.cameras, size=(90, 90), rows=1)
    noise = np.random.default_rng(0).standard_normal((1, 2, *policy.spec.noise_shape))
    for words, solver_config in enumerate(
        [(1, "euler"), (10, "euler"), (3, "heun"), (2, "midpoint")]
    ):
        state = fields["state"] * 10 ** (words - 2)
        obs = vlatune.Observation(state, fields["images"], ["a " + "the bowl " * 4 * words])
        ours, theirs = (
            one.sample(obs, *solver_config, noise=noise, samples=2) for one in (policy, direct)
        )
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert pool.captures == warm


def test_a_failed_capture_leaves_a_policy_that_works(checkpoint, caplog):
    class Broken(CpuPool):
        def capture(self, run):
            raise RuntimeError("operation not permitted when stream is capturing")

    policy = vlatune.load(checkpoint("pi05 relative"), "cpu")
    noise = np.ones((1, *policy.spec.noise_shape))
    expected = policy.sample(policy.example(), noise=noise)
    use_graphs(policy, Broken())
    assert "CUDA graphs cannot be used" in caplog.text
    assert np.array_equal(policy.sample(policy.example(), noise=noise), expected)


@pytest.fixture
def card(monkeypatch):
    def pretend(major, minor, free_gb=0, is_integrated=False):
        found = SimpleNamespace(
            major=major, minor=minor, multi_processor_count=40, is_integrated=is_integrated
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: found)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "this card")
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free_gb * 1e9, 0))
        return torch.device("cuda")

    return pretend


def test_the_precision_follows_the_card(card, checkpoint):
    assert vla_dtype(card(7, 5), None) == torch.float32  # a T4
    assert vla_dtype(card(8, 6), None) == torch.bfloat16
    assert vla_dtype(card(8, 9), FLOAT8) == FLOAT8
    with pytest.raises(vlatune.InputError, match="fp8 needs a GPU with FP8"):
        vla_dtype(card(8, 6), FLOAT8)
    with pytest.raises(vlatune.InputError, match="fp8 needs a GPU with FP8"):
        vlatune.load(checkpoint("pi0 relative"), "cpu", "fp8")
    with pytest.raises(vlatune.InputError, match="fp8 is for pi0"):
        vlatune.load("pusht", "cpu", "fp8")


@pytest.mark.parametrize(("free_gb", "batch"), [(70, 32), (4.6, 10), (0.1, 1)])
def test_the_batch_fits_the_free_memory(free_gb, batch, card, checkpoint, monkeypatch):
    card(8, 6, free_gb)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 7e9)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: 7.4e9)  # 0.1 GB for each row
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    policy = vlatune.load(checkpoint("pi05 relative"), "cpu")
    gpu_memory.fit_batch(policy)
    assert policy.batch == batch


def test_workers_that_render_share_what_the_batch_leaves(card, monkeypatch):
    monkeypatch.setattr(executor, "available_cores", lambda: 16)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=20e9))
    policy = vlatune.load("pusht", "cpu")
    policy.device = card(8, 6, free_gb=5)
    policy.batch_gpu_bytes = 2e9
    env = vlatune.EnvSpec(8, 7, 100, worker_gb=1.0)
    assert executor.max_local_workers(policy, env) == 20
    env = dataclasses.replace(env, worker_gpu_gb=0.5)
    assert executor.max_local_workers(policy, env) == 6
    card(8, 7, free_gb=1, is_integrated=True)  # a Jetson: 18 GB for workers of 1.5 GB
    assert executor.max_local_workers(policy, env) == 12
