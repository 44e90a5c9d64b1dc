"""How widely a policy's chunks scatter for one observation."""

import numpy as np

from vlatune.backends.base import Backend, require_finite
from vlatune.flow.solvers import Depth
from vlatune.spec import Array, Observation

SAMPLES, LARGE_SAMPLES = 32, 8
OBSERVATIONS_A_CALL = 8


def radius(chunks: Array) -> Array:
    """Mean distance [M] from each flattened chunk [M, K, H, A] to its observation's mean chunk."""
    flat = chunks.reshape(*chunks.shape[:2], -1).astype(np.float64)
    return np.linalg.norm(flat - flat.mean(axis=1, keepdims=True), axis=2).mean(axis=1)


def spread_radius(policy: Backend, obs: Observation, depth: Depth, noise_scale: float) -> float:
    """The mean radius over `obs`, in the model's units, without the gripper.

    The draws are the same at every call, so that two settings differ by nothing else.
    """
    generator = np.random.default_rng(0)
    radii = []
    for rows in np.array_split(np.arange(len(obs)), -(-len(obs) // OBSERVATIONS_A_CALL)):
        shape = (
            len(rows),
            LARGE_SAMPLES if policy.spec.large else SAMPLES,
            *policy.spec.noise_shape,
        )
        noise = generator.standard_normal(shape, np.float32) * noise_scale
        depths = [depth] * len(rows)
        chunks = policy.draw_chunks(obs.take(rows), depths, noise).normalised
        require_finite(chunks, depths)
        radii.append(radius(np.delete(chunks, policy.spec.gripper, axis=3)))
    return float(np.concatenate(radii).mean())
