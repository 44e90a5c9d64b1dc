"""The figures of `vlatune spread`: computed per observation, and then averaged into a table row.

s is the number of actions executed from each chunk, and N is the number of solver steps.
Shapes: B observations, K sampled chunks for each, H actions per chunk, A action dimensions.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vlatune.arrays import Array
from vlatune.backends.base import Chunks
from vlatune.commands.spread_observations import ObservationBatch
from vlatune.flow.solvers import SolverConfig
from vlatune.spec import PolicySpec
from vlatune.stats import spread as measures
from vlatune.stats.intervals import Bootstrap

Interval = tuple[float, float] | None

# The figures that are a ratio of two means, each with its numerator and its denominator.
RATIOS = {
    "radius_ratio": ("radius", "reference_radius"),
    "gaussian_radius_ratio": ("gaussian_radius", "reference_radius"),
    "center_shift_share": ("center_shift", "reference_norm"),
}


@dataclass(frozen=True)
class SpreadRow:
    """How the chunks of one (N, solver) scatter, averaged over observations.

    The reference is Euler at the largest N. A field that ends in `_ci` is a 95% confidence
    interval, and one that starts with `gaussian_` is the value expected if the chunks were
    Gaussian. Only `gripper_radius` includes the gripper. None means that a figure does not apply.

    Attributes:
        radius: The mean distance from a chunk to the mean chunk, in the model's normalized units.
        radius_ratio: The radius divided by the reference's.
        center_shift: The distance from the mean chunk to the reference's, in normalized units.
        center_shift_share: That shift divided by the mean norm of a reference chunk.
        corridor_width: The mean sideways distance from the path of a chunk's first s actions to
            the mean path, in the robot's units.
        shape_change: The fraction of the scatter that no rescaling of the reference's explains.
        radius_by_index: The radius of each of a chunk's H actions.
        gripper_radius: The radius of the gripper dimensions alone.
        open_loop_error: The mean distance from a sampled action to the recorded one, over the
            first s actions, in the robot's units.
    """

    N: int | None
    solver: str | None
    radius: float
    radius_ci: Interval
    gaussian_radius: float | None
    radius_ratio: float | None
    radius_ratio_ci: Interval
    gaussian_radius_ratio: float | None
    center_shift: float
    center_shift_ci: Interval
    center_shift_share: float | None
    center_shift_share_ci: Interval
    corridor_width: float
    corridor_width_ci: Interval
    gaussian_corridor_width: float | None
    shape_change: float | None
    shape_change_ci: Interval
    gaussian_shape_change: float | None
    radius_by_index: list[float]
    radius_by_index_ci: tuple[list[float], list[float]] | None
    gaussian_radius_by_index: list[float] | None
    gripper_radius: float | None
    gripper_radius_ci: Interval
    open_loop_error: float | None
    open_loop_error_ci: Interval


class BatchMetrics:
    """Compares the chunks of any (N, solver) with the reference's, on one batch of observations."""

    def __init__(
        self,
        spec: PolicySpec,
        s: int,
        batch: ObservationBatch,
        noise: Array,
        reference: SolverConfig,
        reference_chunks: Chunks,
    ) -> None:
        """`noise` [B, K, ...] is what all the chunks are drawn from."""
        self._action_space = spec.actions
        self._s = s
        self._batch = batch
        without_gripper = spec.actions.without_gripper
        self._reference_normalized = without_gripper(reference_chunks.normalized)
        self._gaussian_fit = None
        # The fit needs a plain flow policy, and more than one step: a single Euler step takes a
        # Gaussian to its mean, which leaves no spread to rescale.
        if reference.N > 1 and not spec.fixed:
            unpadded_noise = noise[:, :, : spec.horizon, : spec.action_dim]
            self._gaussian_fit = measures.GaussianFit(
                self._reference_normalized,
                without_gripper(reference_chunks.actions),
                without_gripper(unpadded_noise),
                reference,
            )

    def per_observation(self, solver_config: SolverConfig, chunks: Chunks) -> dict[str, Array]:
        """Return each figure's values [B, ...] for the chunks that `solver_config` drew."""
        action_space = self._action_space
        normalized = action_space.without_gripper(chunks.normalized)
        actions = action_space.without_gripper(chunks.actions)
        figures = self._scatter_figures(normalized, actions)
        figures["center_shift"] = measures.center_shift(normalized, self._reference_normalized)
        figures["reference_radius"] = measures.radius(self._reference_normalized)
        figures["reference_norm"] = measures.typical_norm(self._reference_normalized)
        if self._gaussian_fit:
            predicted_normalized, predicted_actions = self._gaussian_fit.chunks(solver_config)
            predicted = self._scatter_figures(predicted_normalized, predicted_actions)
            figures |= {f"gaussian_{name}": values for name, values in predicted.items()}
        if action_space.gripper:
            gripper_chunks = chunks.normalized[..., list(action_space.gripper)]
            figures["gripper_radius"] = measures.radius(gripper_chunks)
        if self._batch.recorded_actions is not None:
            assert self._batch.steps_left is not None
            recorded = action_space.without_gripper(self._batch.recorded_actions)
            compared_steps = np.minimum(self._batch.steps_left, self._s)
            figures["open_loop_error"] = measures.open_loop_error(actions, recorded, compared_steps)
        return figures

    def _scatter_figures(self, normalized: Array, actions: Array) -> dict[str, Array]:
        """Return the figures that also have a Gaussian prediction.

        The arguments are the same chunks [B, K, H, A], in the model's units and in the robot's.
        """
        executed = actions[:, :, : self._s]
        return {
            "radius": measures.radius(normalized),
            "radius_by_index": measures.radius_by_index(normalized),
            "shape_change": measures.shape_change(normalized, self._reference_normalized),
            "corridor_width": measures.corridor_width(executed, self._action_space.action_kind),
        }


def average_into_row(
    knobs: Mapping[str, Any], batch_figures: Sequence[Mapping[str, Array]], bootstrap: Bootstrap
) -> SpreadRow:
    """Average the figures of all batches, and add their intervals. `knobs` holds N and solver."""
    per_observation = {
        name: np.concatenate([figures[name] for figures in batch_figures])
        for name in batch_figures[0]
    }
    field_names = [field.name for field in dataclasses.fields(SpreadRow)]
    values = dict(knobs)
    for name in field_names:
        numerator, denominator = RATIOS.get(name, (name, None))
        if numerator not in per_observation:
            continue
        divisors = per_observation[denominator] if denominator else None
        mean, interval = bootstrap.mean(per_observation[numerator], divisors)
        values[name] = mean
        values[f"{name}_ci"] = interval
    # A figure that was not computed is None, and a row has no intervals for the predictions.
    fields: dict[str, Any] = {name: values.get(name) for name in field_names}
    return SpreadRow(**fields)
