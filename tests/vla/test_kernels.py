"""The fused kernels without a GPU: run in Triton's interpreter, and compiled for real cards."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.registry import load_checkpoint
from vlatune.models.vla.acceleration import distinct_launches
from vlatune.ops.float8 import FLOAT8
from vlatune.ops.tiles import Gpu, Tiles

pytest.importorskip("triton")

# Each card, and the KiB of shared memory that one block may have, from CUDA's programming guide.
CARDS = {
    "Jetson AGX Orin": (Gpu(87, 16), 163),
    "RTX 4090": (Gpu(89, 128), 99),
    "H100": (Gpu(90, 132), 227),
    "RTX 5090": (Gpu(120, 170), 99),
}


def test_the_kernels_in_the_interpreter():
    """The interpreter must be chosen before Triton is imported, so it needs a new process."""
    tests = Path(__file__).with_name("interpreted.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--basetemp", Path("inner").absolute(), tests],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-5000:]
    assert "skipped" not in done.stdout


@pytest.fixture(scope="module")
def full_size(builder, tmp_path_factory):
    """A policy with the released model's sizes, and no memory behind its weights."""

    @functools.cache
    def folder(model):
        return str(builder.save_libero(tmp_path_factory.mktemp(model), model, device="meta"))

    def load(model, dtype=torch.bfloat16):
        card = ModelCard(checkpoint=folder(model))
        return load_checkpoint(CheckpointFolder(folder(model)), card, torch.device("meta"), dtype)

    return load


@pytest.mark.parametrize("model", ["pi0", "pi05", "groot", "smolvla"])
def test_every_launch_compiles_and_fits_each_card(model, full_size, monkeypatch):
    import offline_triton

    monkeypatch.setattr("vlatune.models.vla.family.vla_dtype", lambda _, dtype: dtype)
    policies = {dtype: full_size(model, dtype) for dtype in (torch.bfloat16, FLOAT8)}
    # SmolVLA has no tiles of its own for any card, and each card takes long to compile for.
    cards = {"H100": CARDS["H100"]} if model == "smolvla" and "CI" in os.environ else CARDS
    for name, (gpu, shared_kib) in cards.items():
        offline_triton.pretend_to_have(gpu.capability)
        launches = distinct_launches(policies[torch.bfloat16], Tiles(gpu))
        assert {"matmul", "attention", "add_and_norm"} <= {x.kernel.__name__ for x in launches}
        if gpu.has_fp8:
            launches += distinct_launches(policies[FLOAT8], Tiles(gpu))
        for launch in launches:
            kernel = offline_triton.compile_launch(launch)
            assert kernel.metadata.shared <= shared_kib * 1024, (name, launch.options)
            assert gpu.capability >= 90 or "griddepcontrol" not in kernel.asm["ptx"]


@pytest.mark.parametrize("model", ["pi05", "groot", "smolvla"])
def test_no_batch_prompt_frame_or_sample_count_needs_a_new_kernel(model, full_size):
    """Triton's own key decides whether a launch is new, and not `Launch.signature`."""
    import offline_triton

    from vlatune.ops.fused import FusedOps

    policy = full_size(model)
    tiles = Tiles(CARDS["H100"][0])
    offline_triton.pretend_to_have(90)
    warm = {offline_triton.compile_launch(one).hash for one in distinct_launches(policy, tiles)}
    used = set()
    policy.network.ops = FusedOps(
        tiles, launcher=lambda launch: used.add(offline_triton.compile_launch(launch).hash)
    )
    for rows, K, words, size in [(1, 1, 0, (90, 160)), (1, 16, 40, (48, 64)), (3, 1, 7, (64, 64))]:
        for batch in (rows, 11 * rows):
            context = policy.encode(policy.example("the " * words, size).take([0] * batch))
            x = torch.empty(batch * K, *policy.spec.noise_shape, device="meta")
            policy.velocity_at(context, x, 0.3)
    assert used
    assert used <= warm
