"""Prepares a VLA on CUDA: fused kernels if they pass a check, CUDA graphs and a batch size."""

import dataclasses
import logging
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vlatune.backends import gpu_memory
from vlatune.backends.staged import LONG, SHORT
from vlatune.errors import RunError, describe_error, match_choice
from vlatune.machine import available_cores
from vlatune.models.pytrees import named_leaves
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.cuda_graphs import CudaGraphRunner, GraphPool
from vlatune.models.vla.parts import VlaNetwork
from vlatune.ops.float8 import FLOAT8
from vlatune.ops.plain import PlainOps
from vlatune.ops.tiles import SIZE_CLASSES, Gpu, Tiles

if TYPE_CHECKING:  # Triton is imported only where it is used, since it may be missing
    from vlatune.ops.fused import Launch

SWITCH = "VLATUNE_COMPILE"
# The largest difference between the fused and the plain operations, as a share of a result's norm.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, FLOAT8: 1e-1}
MAX_GRAPHED_OBSERVATIONS = 2  # for the prefix, whose capture would stall a larger batch
MAX_GRAPHED_CHUNKS = 64
MAX_GRAPHS = 512  # of each function

log = logging.getLogger("vlatune")


def accelerate(policy: VlaBackend) -> None:
    is_wanted = match_choice(SWITCH, os.environ.get(SWITCH) or "on", ("on", "off")) == "on"
    if policy.device.type != "cuda":
        return
    with torch.cuda.device(policy.device):
        if is_wanted:
            gpu = Gpu.of(policy.device)
            if gpu.has_bf16 and policy.dtype != torch.float32:
                use_fused_ops(policy, Tiles(gpu))
            use_graphs(policy, GraphPool(policy.device))
        gpu_memory.fit_batch(policy)


def use_fused_ops(policy: VlaBackend, tiles: Tiles) -> None:
    """Compile every kernel and check it against the plain operations, which stay on any fault."""
    log.info("Preparing the fused kernels")
    try:
        from vlatune.ops.fused import FusedOps

        _run_in_parallel(distinct_launches(policy, tiles), policy.device)
        for rows, sizes in [(1, SIZE_CLASSES), (2, [0])]:
            expected = _trial(policy, PlainOps(), rows)
            for size in sizes:
                found = _trial(policy, FusedOps(tiles, size), rows)
                _require_agreement(found, expected, TOLERANCES[policy.dtype])
    except Exception as error:  # Triton's errors have no common base
        policy.network.ops = PlainOps()
        cause = str(error) if isinstance(error, RunError) else describe_error(error)
        log.warning(
            "The fused kernels cannot be used: %.500s. Going on with the plain operations, which "
            "are slower.",
            cause,
        )
    else:
        policy.network.ops = FusedOps(tiles)


def distinct_launches(policy: VlaBackend, tiles: Tiles) -> list["Launch"]:
    """One launch of each kernel that any batch, prompt or K can need. None of them is run."""
    from vlatune.ops.fused import FusedOps

    launches: list[Launch] = []
    seen = set()

    def keep(launch: "Launch") -> None:
        if (signature := launch.signature()) not in seen:
            seen.add(signature)
            launches.append(launch)

    for size in SIZE_CLASSES:
        _trial(policy, FusedOps(tiles, size, keep), rows=1)
    return launches


def _run_in_parallel(launches: list["Launch"], device: torch.device) -> None:
    """A kernel compiles at its first launch, and the compiler runs mostly outside the GIL.

    Errors are not read here. The check that follows launches the same kernels, and meets them.
    """

    def run(launch: "Launch") -> None:
        with torch.cuda.device(device):
            launch.run()

    if device.type == "cuda":  # elsewhere they are interpreted, and nothing compiles
        with ThreadPoolExecutor(available_cores()) as pool:
            for launch in launches:
                pool.submit(run, launch)


@torch.inference_mode()
def _trial(policy: VlaBackend, ops: PlainOps, rows: int) -> dict[str, Tensor]:
    """The prefix and one velocity, for so many observations and as many samples of each."""
    policy.network.ops = ops
    obs = policy.example(size=(256, 256)).take(np.zeros(rows, int))
    context = policy.encode(dataclasses.replace(obs, prompt=[SHORT, LONG][:rows]))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows * rows, *policy.spec.noise_shape, generator=generator).to(policy.device)
    return {**named_leaves(context.prefix), "velocity": policy.velocity_at(context, x, 0.5)}


def _require_agreement(
    found: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float
) -> None:
    for name, wanted in expected.items():
        gap = (found[name].float() - wanted.float()).norm()
        size = wanted.float().norm()
        if size.isfinite() and not gap <= tolerance * size:
            raise RunError(f"their {name} differs from the plain operations' by {gap / size:.1%}")


def use_graphs(policy: VlaBackend, pool: GraphPool) -> None:
    """Capture every prompt length at batch 1. If that fails, kernels are launched one by one."""

    def is_small_prefix(images: Tensor, *_: Tensor) -> bool:
        return len(images) <= MAX_GRAPHED_OBSERVATIONS

    def is_small_step(_: object, x: Tensor) -> bool:
        return x.shape[0] * x.shape[1] <= MAX_GRAPHED_CHUNKS

    network = policy.network
    stages: dict[str, Callable[..., bool]] = {"encode": is_small_prefix, "velocity": is_small_step}
    if type(network).see is not VlaNetwork.see:
        stages["see"] = is_small_prefix
    for name, is_small in stages.items():
        setattr(network, name, CudaGraphRunner(getattr(network, name), pool, is_small, MAX_GRAPHS))
    try:
        policy.warm_up(policy.example(size=(256, 256)), samples=1)
    except RuntimeError as error:
        for name in stages:
            delattr(network, name)
        log.warning(
            "CUDA graphs cannot be used: %.500s. Calls will be slower.", describe_error(error)
        )
