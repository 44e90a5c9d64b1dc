"""`vlatune spread`: every depth on the same observations and the same noise."""

import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlatune.backends.base import Backend, Chunks, as_input_error, require_finite
from vlatune.commands.spread_observations import ObservationBatch, observation_source
from vlatune.errors import InputError
from vlatune.flow.solvers import SolverConfig
from vlatune.spec import Array, PolicySpec
from vlatune.stats import spread as measures
from vlatune.stats.intervals import Bootstrap
from vlatune.sweep.options import MAX_CELLS, SpreadOptions
from vlatune.sweep.protocol import file_label

FANS, PATHS_A_FAN = 3, 32
Interval = tuple[float, float] | None

log = logging.getLogger("vlatune")


@dataclass(frozen=True)
class SpreadRow:
    """docs/spread.md defines each figure. Those named gaussian_ are the Gaussian prediction."""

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


@dataclass(frozen=True)
class SpreadResult:
    rows: tuple[SpreadRow, ...]
    reference: Mapping[str, Any]  # the depth that ratios and shifts are to
    s: int
    samples: int
    observations: int
    folder: Path

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {**dataclasses.asdict(self), "folder": str(self.folder)}


class SampledTrajectories(NamedTuple):
    """One observation's sampled paths [K, n, A] at each depth, for drawing."""

    state: Array
    paths: Sequence[Array]
    horizon: int  # the last so many points of a path are its actions
    scene: str | None  # the environment's name, where it is known


def run_spread(
    options: SpreadOptions, loaded: Backend | None, progress: Callable[[int, int], None]
) -> tuple[SpreadResult, list[SampledTrajectories]]:
    source = observation_source(options, loaded)
    policy, spec = source.policy, source.policy.spec
    solver_configs = _depths(options, policy)
    reference = SolverConfig(max(solver_config.N for solver_config in solver_configs), "euler")
    s, K = options.s or spec.s, options.samples or measures.default_sample_count(spec)
    if s > spec.horizon:
        raise InputError(f"s={s} is longer than the policy's chunk. Choose 1 to {spec.horizon}.")
    generator, seen = np.random.default_rng(options.seed), 0
    figures: dict[SolverConfig, list[dict[str, Array]]] = {
        solver_config: [] for solver_config in solver_configs
    }
    episodes, fans = [], []
    count, sightings = source.gather(rows_a_call=max(256 // K, 1))
    drawn_at = np.linspace(0, count - 1, FANS, endpoint=False).astype(int)
    log.info("%s: %d samples at each of %d observations, over s=%d", options.model, K, count, s)
    for batch_of_obs in sightings:
        progress(seen, count)
        noise = measures.centered_noise(generator, (len(batch_of_obs.obs), K, *spec.noise_shape))
        spec.require_instruction(batch_of_obs.obs, "the data has none. Give it with --prompt.")
        with as_input_error():
            policy.check_observation(batch_of_obs.obs)
            drawn = dict(
                zip(
                    solver_configs,
                    policy.draw_at_each(batch_of_obs.obs, solver_configs, noise),
                    strict=True,
                )
            )
        for solver_config, chunks in drawn.items():
            require_finite(chunks.actions, [solver_config] * len(noise))
        batch = _Batch(spec, s, batch_of_obs, drawn[reference], noise, reference)
        for solver_config, chunks in drawn.items():
            figures[solver_config].append(batch.figures(solver_config, chunks))
        for row in np.flatnonzero(np.isin(seen + np.arange(len(noise)), drawn_at)):
            arms = [_arm(spec, chunks.actions)[row, :PATHS_A_FAN] for chunks in drawn.values()]
            paths = [measures.paths(arm, spec.action_kind) for arm in arms]
            fans.append(
                SampledTrajectories(batch_of_obs.obs.state[row], paths, spec.horizon, source.scene)
            )
        episodes.append(batch_of_obs.episodes)
        seen += len(noise)
    progress(count, count)
    bootstrap = Bootstrap(np.concatenate(episodes))
    absent = dict.fromkeys({"N", "solver"} & set(spec.fixed))
    rows = tuple(_row(d._asdict() | absent, parts, bootstrap) for d, parts in figures.items())
    folder = Path(options.out or f"reports/spread_{file_label(options.model)}").expanduser()
    return SpreadResult(rows, reference._asdict() | absent, s, K, count, folder), fans


class _Batch:
    """A few observations at the reference depth, which the other depths are held against."""

    def __init__(
        self,
        spec: PolicySpec,
        s: int,
        seen: ObservationBatch,
        chunks: Chunks,
        noise: Array,
        solver_config: SolverConfig,
    ) -> None:
        self._spec, self._s, self._seen = spec, s, seen
        self._reference = _arm(spec, chunks.normalised)
        self._fit = None
        if (
            solver_config.N > 1 and not spec.fixed
        ):  # one Euler step leaves a Gaussian no spread to scale
            noise = _arm(spec, noise[:, :, : spec.horizon, : spec.action_dim])
            actions = _arm(spec, chunks.actions)
            self._fit = measures.GaussianFit(self._reference, actions, noise, solver_config)

    def figures(self, solver_config: SolverConfig, chunks: Chunks) -> dict[str, Array]:
        """A value for each observation."""
        spec, seen = self._spec, self._seen
        arm, actions = _arm(spec, chunks.normalised), _arm(spec, chunks.actions)
        found = self._scatter(arm, actions) | {
            "center_shift": measures.center_shift(arm, self._reference),
            "reference_radius": measures.radius(self._reference),
            "reference_norm": measures.typical_norm(self._reference),
        }
        if self._fit:
            predicted = self._scatter(*self._fit.chunks(solver_config))
            found |= {f"gaussian_{name}": values for name, values in predicted.items()}
        if spec.gripper:
            found["gripper_radius"] = measures.radius(chunks.normalised[..., list(spec.gripper)])
        if seen.recorded is not None:
            recorded, steps = _arm(spec, seen.recorded), np.minimum(seen.steps_left, self._s)
            found["open_loop_error"] = measures.open_loop_error(actions, recorded, steps)
        return found

    def _scatter(self, arm: Array, actions: Array) -> dict[str, Array]:
        executed = actions[:, :, : self._s]
        return {
            "radius": measures.radius(arm),
            "radius_by_index": measures.radius_by_index(arm),
            "shape_change": measures.shape_change(arm, self._reference),
            "corridor_width": measures.corridor_width(executed, self._spec.action_kind),
        }


def _row(
    knobs: Mapping[str, Any], parts: Sequence[Mapping[str, Array]], bootstrap: Bootstrap
) -> SpreadRow:
    values = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    ratios = {
        "radius_ratio": ("radius", "reference_radius"),
        "gaussian_radius_ratio": ("gaussian_radius", "reference_radius"),
        "center_shift_share": ("center_shift", "reference_norm"),
    }
    found = dict(knobs)
    for name in (field.name for field in dataclasses.fields(SpreadRow)):
        over, under = ratios.get(name, (name, None))
        if over in values:
            found[name], found[f"{name}_ci"] = bootstrap.mean(values[over], values.get(under or ""))
    return SpreadRow(*(found.get(field.name) for field in dataclasses.fields(SpreadRow)))  # type: ignore[arg-type]


def _depths(options: SpreadOptions, policy: Backend) -> list[SolverConfig]:
    policy.refuse_unsupported(options.model_dump(include={"N", "solver"}))
    spec = policy.spec
    steps = sorted(options.N or ({spec.N} if "N" in spec.fixed else {1, 2, spec.N}))
    solver_configs = [
        SolverConfig(N, solver) for solver in options.solver or ["euler"] for N in steps
    ]
    if len(solver_configs) > MAX_CELLS:
        raise InputError(f"That is over the limit of {MAX_CELLS:,} rows. Give fewer values.")
    return list(dict.fromkeys([*solver_configs, SolverConfig(steps[-1], "euler")]))


def _arm(spec: PolicySpec, chunks: Array) -> Array:
    return np.delete(chunks, spec.gripper, axis=-1)
