"""How a policy's chunks scatter for one observation. docs/spread.md defines each figure.

Shapes: M observations, K samples of each, H steps, A action dimensions.
"""

import functools
import math

import numpy as np
import torch

from vlatune.flow.solvers import SolverConfig, integrate
from vlatune.spec import Array, PolicySpec

SAMPLES, LARGE_SAMPLES = 32, 8
SIGMAS = np.geomspace(1e-5, 1e3, 4001)  # of the Gaussians that predictions are read from


def default_sample_count(policy: PolicySpec) -> int:
    return LARGE_SAMPLES if policy.large else SAMPLES


def centered_noise(generator: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """[M, K, ...]. Each draw is standard normal, and an observation's K sum to zero.

    So the mean chunk carries no error from the draws' own mean, which would pass for a shift.
    """
    draws, K = generator.standard_normal(shape, np.float32), shape[1]
    return (draws - draws.mean(axis=1, keepdims=True)) * math.sqrt(K / (K - 1))


def deviations(chunks: Array) -> Array:
    """[M, K, H, A], each less its observation's mean."""
    chunks = chunks.astype(np.float64)
    return chunks - chunks.mean(axis=1, keepdims=True)


def radius(chunks: Array) -> Array:
    """[M]: the mean distance from each flattened chunk to the mean chunk."""
    return _lengths(deviations(chunks), 2).mean(axis=1)


def radius_by_index(chunks: Array) -> Array:
    """[M, H]."""
    return _lengths(deviations(chunks), 3).mean(axis=1)


def center_shift(chunks: Array, reference: Array) -> Array:
    """[M]: the distance between the two mean chunks."""
    return _lengths((chunks.astype(np.float64) - reference).mean(axis=1), 1)


def typical_norm(chunks: Array) -> Array:
    return _lengths(chunks, 2).mean(axis=1)


def shape_change(chunks: Array, reference: Array) -> Array:
    """[M]: the share of the scatter that no rescaling of the reference's explains; NaN if none."""
    ours, theirs = (deviations(part).reshape(len(part), -1) for part in (chunks, reference))
    sizes = _lengths(ours, 1) * _lengths(theirs, 1)
    is_flat = _lengths(ours, 1) <= 1e-5 * _lengths(theirs, 1)  # only rounding is left
    cosine = (ours * theirs).sum(axis=1) / np.where(is_flat | (sizes == 0), np.nan, sizes)
    return np.sqrt(1 - np.clip(cosine, 0, 1) ** 2)


def paths(actions: Array, kind: str | None) -> Array:
    """Where actions [..., n, A] lead. A path of changes starts at the origin."""
    if kind != "delta":
        return actions.astype(np.float64)
    summed = actions.cumsum(axis=-2, dtype=np.float64)
    return np.concatenate([np.zeros_like(summed[..., :1, :]), summed], axis=-2)


def corridor_width(actions: Array, kind: str | None) -> Array:
    """[M]: the paths' mean distance from their mean path, across its direction of travel."""
    points = paths(actions, kind)
    travel = (points[:, :, -1] - points[:, :, 0]).mean(axis=1)
    ahead = (travel / np.maximum(_lengths(travel, 1), 1e-12)[:, None])[:, None, None]
    off = deviations(points[:, :, -actions.shape[2] :])
    return _lengths(off - (off * ahead).sum(axis=3, keepdims=True) * ahead, 3).mean(axis=(1, 2))


def open_loop_error(actions: Array, recorded: Array, steps: Array) -> Array:
    """[M]: the mean distance from the recorded action [M, H, A], over each one's first `steps`."""
    distances = _lengths(actions - recorded[:, None], 3).mean(axis=1)
    return distances.mean(axis=1, where=np.arange(distances.shape[1]) < steps[:, None])


class GaussianFit:
    """What other depths would draw if the chunks were Gaussian, given one depth's draws.

    For a Gaussian, every solver multiplies the noise along each principal axis by a gain that
    depends only on σ there. The reference's gains give the σ, and those give any other depth's.
    """

    def __init__(
        self, chunks: Array, actions: Array, noise: Array, solver_config: SolverConfig
    ) -> None:
        """`chunks` are in the model's units, and `actions` are the same in the robot's."""
        self._chunks, self._actions = chunks, actions
        self._scatter, noise = _flat(deviations(chunks)), _flat(deviations(noise))
        self._axes = np.linalg.svd(np.concatenate(self._scatter), full_matrices=False)[2]
        self._along = self._scatter @ self._axes.T
        gains = _lengths(self._along.mT, 2) / _lengths((noise @ self._axes.T).mT, 2)
        self._gains = gaussian_gains(solver_config)
        self._place = np.log(np.maximum(gains, 1e-300))[:, None]
        # Decoding is affine for one observation, so its own samples show it where they reach.
        self._decoding = np.linalg.pinv(self._scatter, rcond=1e-4), _flat(deviations(actions))

    def chunks(self, solver_config: SolverConfig) -> tuple[Array, Array]:
        """In the model's units and in the robot's."""
        ratios = np.interp(
            self._place, np.log(self._gains), gaussian_gains(solver_config) / self._gains
        )
        scatter, shape = (self._along * ratios) @ self._axes, self._chunks.shape
        decoded = scatter @ self._decoding[0] @ self._decoding[1]
        means = (part.mean(axis=1, keepdims=True) for part in (self._chunks, self._actions))
        return next(means) + scatter.reshape(shape), next(means) + decoded.reshape(shape)


@functools.cache
def gaussian_gains(solver_config: SolverConfig) -> Array:
    """The output's standard deviation for each of SIGMAS, under the exact velocity."""
    variance = torch.from_numpy(SIGMAS) ** 2

    def velocity(x: torch.Tensor, t: float) -> torch.Tensor:
        return (t - (1 - t) * variance) / (t**2 + (1 - t) ** 2 * variance) * x

    return integrate(velocity, torch.ones_like(variance), solver_config).numpy()


def _flat(chunks: Array) -> Array:
    return chunks.reshape(*chunks.shape[:2], -1)


def _lengths(values: Array, first_axis: int) -> Array:
    """Euclidean, over `first_axis` and all after it."""
    return np.sqrt(np.square(values, dtype=np.float64).sum(tuple(range(first_axis, values.ndim))))
