"""Measures of how widely a policy's action chunks scatter for one observation.

Unless a function says otherwise, `chunks` and `actions` are [M, K, H, A]: M observations, K samples
of each, H steps per chunk and A action dimensions. `chunks` are in the model's normalized units and
`actions` in the robot's. A `reference` holds the chunks that the reference solver drew from the
same noise. Distances are Euclidean. docs/spread.md explains how to read each measure.
"""

import functools
import math

import numpy as np
import torch

from vlatune.arrays import Array
from vlatune.flow.solvers import SolverConfig, integrate
from vlatune.spec import PolicySpec

DEFAULT_SAMPLES = 32
DEFAULT_SAMPLES_FOR_LARGE_POLICY = 8
SIGMAS = np.geomspace(1e-5, 1e3, 4001)  # The standard deviations that `gaussian_gains` tabulates.


def default_sample_count(policy: PolicySpec) -> int:
    """Return the default K, the number of chunks to sample per observation."""
    return DEFAULT_SAMPLES_FOR_LARGE_POLICY if policy.large else DEFAULT_SAMPLES


def centered_noise(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw standard normal noise of `shape` [M, K, ...], in which each K draws sum to zero.

    Otherwise the draws' own mean would move the mean chunk, and be mistaken for a center shift.
    """
    K = shape[1]
    draws = generator.standard_normal(shape, np.float32)
    # Centering shrinks the variance by (K − 1) / K, so scale it back to 1.
    return (draws - draws.mean(axis=1, keepdims=True)) * math.sqrt(K / (K - 1))


def deviations(chunks: Array) -> Array:
    """Subtract each observation's mean chunk from its K chunks, in float64."""
    chunks = chunks.astype(np.float64)
    return chunks - chunks.mean(axis=1, keepdims=True)


def radius(chunks: Array) -> Array:
    """Return the mean distance from each flattened chunk to the mean chunk, [M]."""
    return _norm(deviations(chunks), 2).mean(axis=1)


def radius_by_index(chunks: Array) -> Array:
    """Return the radius of each step of the chunk separately, [M, H]."""
    return _norm(deviations(chunks), 3).mean(axis=1)


def center_shift(chunks: Array, reference: Array) -> Array:
    """Return the distance between the mean chunk and the reference's mean chunk, [M]."""
    return _norm((chunks.astype(np.float64) - reference).mean(axis=1), 1)


def typical_norm(chunks: Array) -> Array:
    """Return the mean length of a flattened chunk, [M]."""
    return _norm(chunks, 2).mean(axis=1)


def shape_change(chunks: Array, reference: Array) -> Array:
    """Return the share of the scatter that no rescaling of the reference's scatter explains, [M].

    This is the sine of the angle between the two, from 0 to 1. It is NaN if either has no scatter.
    """
    scatter = deviations(chunks).reshape(len(chunks), -1)
    reference_scatter = deviations(reference).reshape(len(reference), -1)
    size = _norm(scatter, 1)
    reference_size = _norm(reference_scatter, 1)
    size_product = size * reference_size
    is_only_rounding = size <= 1e-5 * reference_size
    is_undefined = is_only_rounding | (size_product == 0)
    dot_product = (scatter * reference_scatter).sum(axis=1)
    cosine = dot_product / np.where(is_undefined, np.nan, size_product)
    return np.sqrt(1 - np.clip(cosine, 0, 1) ** 2)


def paths(actions: Array, kind: str | None) -> Array:
    """Return the points that `actions`, [..., n, A], lead through.

    Position actions are those points already. Actions of the kind "delta" are summed from the
    origin, which is included, and so give n + 1 points.
    """
    if kind != "delta":
        return actions.astype(np.float64)
    summed = actions.cumsum(axis=-2, dtype=np.float64)
    origin = np.zeros_like(summed[..., :1, :])
    return np.concatenate([origin, summed], axis=-2)


def corridor_width(actions: Array, kind: str | None) -> Array:
    """Return the paths' mean distance from their mean path, across its direction of travel, [M]."""
    points = paths(actions, kind)
    travel = (points[:, :, -1] - points[:, :, 0]).mean(axis=1)
    unit_travel = travel / np.maximum(_norm(travel, 1), 1e-12)[:, None]
    direction = unit_travel[:, None, None]  # [M, 1, 1, A]
    steps = actions.shape[2]
    offsets = deviations(points[:, :, -steps:])  # This leaves out the origin of a delta path.
    along_travel = (offsets * direction).sum(axis=3, keepdims=True) * direction
    return _norm(offsets - along_travel, 3).mean(axis=(1, 2))


def open_loop_error(actions: Array, recorded: Array, steps: Array) -> Array:
    """Return the mean distance from the sampled to the `recorded` actions [M, H, A], as [M].

    Only the first `steps`, [M], of each observation's chunk count.
    """
    distances = _norm(actions - recorded[:, None], 3).mean(axis=1)
    is_counted = np.arange(distances.shape[1]) < steps[:, None]
    return distances.mean(axis=1, where=is_counted)


class GaussianFit:
    """Predicts the chunks that any (N, solver) would draw if the policy's chunks were Gaussian.

    For a Gaussian, a solver multiplies the noise along each principal axis by a gain that depends
    only on the standard deviation σ along that axis. So this class finds the axes by principal
    component analysis of the reference's chunks and measures the reference's gain along each. That
    gain gives σ, and σ gives the gain of any other solver.
    """

    def __init__(
        self, chunks: Array, actions: Array, noise: Array, solver_config: SolverConfig
    ) -> None:
        """Fit to the `chunks`, decoded as `actions`, that `solver_config` drew from `noise`."""
        self._shape = chunks.shape
        self._mean_chunk = chunks.mean(axis=1, keepdims=True)
        self._mean_actions = actions.mean(axis=1, keepdims=True)
        scatter = _flat_deviations(chunks)
        self._principal_axes = np.linalg.svd(np.concatenate(scatter), full_matrices=False).Vh
        self._components = scatter @ self._principal_axes.T  # [M, K, axes]
        noise_components = _flat_deviations(noise) @ self._principal_axes.T
        measured_gains = _norm(self._components.mT, 2) / _norm(noise_components.mT, 2)
        self._log_measured_gains = np.log(np.maximum(measured_gains, 1e-300))[:, None]
        self._reference_gains = gaussian_gains(solver_config)
        # For one observation, decoding is affine. So a least-squares fit to that observation's own
        # samples recovers it, within the subspace that they span.
        self._scatter_pseudoinverse = np.linalg.pinv(scatter, rcond=1e-4)
        self._action_scatter = _flat_deviations(actions)

    def chunks(self, solver_config: SolverConfig) -> tuple[Array, Array]:
        """Return the predicted chunks, first in the model's units and then in the robot's.

        They are what `solver_config`, a number of solver steps N and a solver, would draw.
        """
        ratio_by_sigma = gaussian_gains(solver_config) / self._reference_gains
        ratios = np.interp(self._log_measured_gains, np.log(self._reference_gains), ratio_by_sigma)
        scatter = (self._components * ratios) @ self._principal_axes
        action_scatter = scatter @ self._scatter_pseudoinverse @ self._action_scatter
        chunks = self._mean_chunk + scatter.reshape(self._shape)
        actions = self._mean_actions + action_scatter.reshape(self._shape)
        return chunks, actions


@functools.cache
def gaussian_gains(solver_config: SolverConfig) -> Array:
    """Return the standard deviation of the solver's output for a Gaussian of each σ in SIGMAS.

    The solver integrates that Gaussian's exact velocity field, starting from unit noise.
    """
    variance = torch.from_numpy(SIGMAS) ** 2

    def velocity(x: torch.Tensor, t: float) -> torch.Tensor:
        # This is E[noise − chunk | x], where x = t × noise + (1 − t) × chunk.
        return (t - (1 - t) * variance) / (t**2 + (1 - t) ** 2 * variance) * x

    return integrate(velocity, torch.ones_like(variance), solver_config).numpy()


def _flat_deviations(chunks: Array) -> Array:
    """Return `deviations` with each chunk flattened, [M, K, H × A]."""
    return deviations(chunks).reshape(*chunks.shape[:2], -1)


def _norm(values: Array, first_axis: int) -> Array:
    """Return the Euclidean norm over `first_axis` and all later axes, in float64."""
    axes = tuple(range(first_axis, values.ndim))
    return np.sqrt(np.square(values, dtype=np.float64).sum(axes))
