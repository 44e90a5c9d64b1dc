"""Prepare a VLA on CUDA: fused kernels if they pass a check, CUDA graphs, and a batch size.

A VLA (vision-language-action model) runs its "prefix" once per observation, and then its solver
steps on K samples of each. Fused kernels are in ops/, where tiles.py explains size classes.
"""

import dataclasses
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from vlatune.backends import gpu_memory
from vlatune.backends.examples import LONG_PROMPT, SHORT_PROMPT
from vlatune.errors import RunError, describe_error, match_choice
from vlatune.machine import available_cores
from vlatune.models.pytrees import named_leaves
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.cuda_graphs import GraphPool
from vlatune.models.vla.network import CudaGraphNetwork, EagerNetwork
from vlatune.ops.float8 import FLOAT8
from vlatune.ops.plain import PlainOps
from vlatune.ops.tiles import SIZE_CLASSES, Gpu, Tiles

if TYPE_CHECKING:  # Triton is imported only where it is used, since it may be missing
    from vlatune.ops.fused import Launch

COMPILE_VARIABLE = "VLATUNE_COMPILE"  # "off" turns off the fused kernels and the CUDA graphs
# The largest difference between the fused and the plain operations, as a share of a result's norm.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, FLOAT8: 1e-1}

log = logging.getLogger("vlatune")


def accelerate(policy: VlaBackend) -> None:
    """Speed up a policy that is on CUDA, and choose its batch size. Leave any other unchanged."""
    choice = match_choice(COMPILE_VARIABLE, os.environ.get(COMPILE_VARIABLE) or "on", ("on", "off"))
    if policy.device.type != "cuda":
        return
    with torch.cuda.device(policy.device):
        if choice == "on":
            gpu = Gpu.of(policy.device)
            if gpu.has_bf16 and policy.dtype != torch.float32:
                use_fused_ops(policy, Tiles(gpu))
            use_graphs(policy, GraphPool(policy.device))
        gpu_memory.fit_batch(policy)


def eager_network(policy: VlaBackend) -> EagerNetwork:
    """Return the policy's network, which must not yet have been replaced by graphs."""
    if not isinstance(policy.network, EagerNetwork):
        raise TypeError(f"An eager network is needed, not {type(policy.network).__name__}.")
    return policy.network


def use_fused_ops(policy: VlaBackend, tiles: Tiles) -> None:
    """Compile every kernel and check it against the plain operations, which stay on any fault."""
    log.info("Preparing the fused kernels")
    network = eager_network(policy)
    try:
        from vlatune.ops.fused import FusedOps

        _compile_in_parallel(distinct_launches(policy, tiles), policy.device)
        # Every size class of tiles is checked at batch size 1, and one of them at batch size 2.
        for batch_size, size_classes in [(1, SIZE_CLASSES), (2, [0])]:
            expected = _run_trial(policy, PlainOps(), batch_size)
            for size_class in size_classes:
                actual = _run_trial(policy, FusedOps(tiles, size_class), batch_size)
                _require_agreement(actual, expected, TOLERANCES[policy.dtype])
    except Exception as error:  # Triton's errors have no common base class
        network.ops = PlainOps()
        cause = str(error) if isinstance(error, RunError) else describe_error(error)
        log.warning(
            "The fused kernels cannot be used: %.500s. Going on with the plain operations, which "
            "are slower.",
            cause,
        )
    else:
        network.ops = FusedOps(tiles)


def distinct_launches(policy: VlaBackend, tiles: Tiles) -> list["Launch"]:
    """Return one launch of each kernel that any batch, prompt or K can need, without running it."""
    from vlatune.ops.fused import FusedOps

    launches: dict[object, Launch] = {}

    def record(launch: "Launch") -> None:
        launches.setdefault(launch.signature(), launch)

    for size_class in SIZE_CLASSES:
        _run_trial(policy, FusedOps(tiles, size_class, record), batch_size=1)
    return list(launches.values())


def _compile_in_parallel(launches: list["Launch"], device: torch.device) -> None:
    """Launch each kernel in a thread, which compiles it. The compiler mostly releases the GIL.

    Errors are not read here. The check that follows launches the same kernels, and meets them.
    """

    def run(launch: "Launch") -> None:
        with torch.cuda.device(device):
            launch.run()

    if device.type == "cuda":  # elsewhere the kernels are interpreted, and nothing compiles
        with ThreadPoolExecutor(available_cores()) as pool:
            for launch in launches:
                pool.submit(run, launch)


@torch.inference_mode()
def _run_trial(policy: VlaBackend, ops: PlainOps, batch_size: int) -> dict[str, Tensor]:
    """Run the prefix and one solver step with `ops`, and return every output by name.

    `batch_size` is both the number of observations and K, the number of samples of each.
    """
    eager_network(policy).ops = ops
    obs = policy.example(size=(256, 256)).take(np.zeros(batch_size, int))
    prompts = [SHORT_PROMPT, LONG_PROMPT][:batch_size]
    context = policy.encode(dataclasses.replace(obs, prompt=prompts))
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(batch_size * batch_size, *policy.spec.noise_shape, generator=generator)
    velocity = policy.velocity_at(context, x.to(policy.device), 0.5)
    return {**named_leaves(context.prefix), "velocity": velocity}


def _require_agreement(
    actual: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float
) -> None:
    """Raise RunError if any output's relative error is over `tolerance`, or is NaN."""
    for name, reference in expected.items():
        error = (actual[name].float() - reference.float()).norm()
        norm = reference.float().norm()
        if norm.isfinite() and not error <= tolerance * norm:
            raise RunError(f"their {name} differs from the plain operations' by {error / norm:.1%}")


def use_graphs(policy: VlaBackend, pool: GraphPool) -> None:
    """Switch to CUDA graphs, and capture every prompt length at batch size 1.

    If a capture fails, the policy goes back to its eager network.
    """
    eager = eager_network(policy)
    policy.network = CudaGraphNetwork(eager, pool)
    try:
        policy.warm_up(policy.example(size=(256, 256)), samples=1)
    except RuntimeError as error:
        policy.network = eager
        log.warning(
            "CUDA graphs cannot be used: %.500s. Calls will be slower.", describe_error(error)
        )
