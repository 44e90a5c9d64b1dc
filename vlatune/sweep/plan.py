"""Every episode of a grid, fixed before any of them runs."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vlatune.backends.base import Backend
from vlatune.control.knob_table import KNOBS
from vlatune.control.knobs import MEASURED
from vlatune.control.phases import Phases
from vlatune.control.profile import Profile
from vlatune.control.scheduler import Hooks
from vlatune.control.setting import Setting
from vlatune.envs.base import Episode, NamedEnv, task_named
from vlatune.envs.real_robot import check_open_loop_time
from vlatune.errors import InputError
from vlatune.plugins import absolute_code_ref
from vlatune.runs.episodes import EpisodeJob
from vlatune.spec import Array, PolicySpec
from vlatune.sweep.options import MAX_CELLS, Axes, GridOptions

MAX_EPISODES = 2_000_000
BLOCK = 500  # episodes that every cell finishes before any goes on
SHORT_S = 5  # a default sweep that has an s this short needs no shorter one


@dataclass(frozen=True)
class Plan:
    cells: tuple[Setting, ...]
    tasks: tuple[str, ...]
    episodes: int  # per task and cell

    @classmethod
    def make(cls, options: GridOptions, policy: Backend, named: NamedEnv) -> Self:
        env, options = named.spec, _for_an_arm(options) if named.robot else options
        tasks = dict.fromkeys(task_named(name, env) for name in options.tasks or env.tasks)
        plan = cls(cells_of(options, policy), tuple(tasks), options.episodes or env.episodes)
        if plan.size > MAX_EPISODES:
            raise InputError(
                f"The grid has {plan.size:,} episodes, over the limit of {MAX_EPISODES:,}. "
                "Lower --episodes or sweep fewer values."
            )
        for cell in plan.cells:
            if named.robot:  # again once a delay is measured
                check_open_loop_time(named.robot, cell)
        return plan

    @property
    def size(self) -> int:
        return len(self.cells) * len(self.tasks) * self.episodes


def default_s(spec: PolicySpec) -> dict[str, int]:
    """By name. A fine-tune often states s = H, and does far better at a fraction of it."""
    H = spec.horizon
    values = {"the default": spec.s, "H/2": max(H // 2, 1), "H": H}
    if min(values.values()) > max(H / 3, SHORT_S):
        return {"H/5": H // 5, **values}
    return values


def cells_of(axes: Axes, policy: Backend) -> tuple[Setting, ...]:
    """Return the grid's cells: the product of the values of every knob.

    A cell whose delay is `measured` gets a delay of 1 here, until its latency has been measured.
    """
    given = axes.given_knobs()
    policy.refuse_unsupported(given)
    values = _values_to_sweep(given, policy.spec)
    if math.prod(map(len, values.values())) > MAX_CELLS:
        raise InputError(f"The grid is over the limit of {MAX_CELLS:,} cells. Sweep fewer values.")
    if "select" in given and max(values["K"]) == 1:
        raise InputError("--select chooses among candidates, so it needs --K above 1.")
    if MEASURED in values["delay"] and policy.spec.rate_hz is None:
        raise InputError("--delay measured needs the control rate. State rate_hz in the card.")

    cells = []
    code_hashes: dict[tuple[str | None, ...], str] = {}
    for combination in itertools.product(*values.values()):
        knobs = dict(zip(values, combination, strict=True))
        if knobs["delay"] == MEASURED:
            knobs |= {"delay": 1, "is_measured": True}
        if knobs["K"] == 1:  # there is nothing to select, so these cells are all the same
            knobs["select"] = KNOBS["select"].default
        cell = Setting(**knobs)
        policy.require_runnable(cell)
        function_names = Hooks.names(cell)
        if function_names not in code_hashes:
            code_hashes[function_names] = Hooks.of(cell).source_hash()
        cells.append(dataclasses.replace(cell, code=code_hashes[function_names]))
    return tuple(dict.fromkeys(cells))


def _values_to_sweep(given: Mapping[str, Sequence[Any]], spec: PolicySpec) -> dict[str, list[Any]]:
    """Return each knob's values: those that the user gave, or else the default ones."""
    values = {name: [knob.default] for name, knob in KNOBS.items()}
    values["s"] = list(set(default_s(spec).values()))
    values["N"] = [spec.N] if "N" in spec.fixed else list({2, spec.N})
    for name, texts in given.items():
        values[name] = [knob_value(name, text) for text in texts]
    values["s"].sort()
    values["N"].sort()
    return values


def knob_value(name: str, given: Any) -> Any:
    """Convert one value of a knob from the form that a user writes to a `Setting`'s."""
    knob = KNOBS[name]
    if knob.default is None and str(given).strip().lower() == "none":
        return None
    if name == "phases":
        return _read_phases(Path(given.strip()))
    return absolute_code_ref(given) if knob.names_code else given


def jobs_for(
    missing: Mapping[Setting, Array], tasks: Sequence[str], episode: Callable[[str, int], Episode]
) -> Iterator[EpisodeJob]:
    """The episodes marked in each cell's mask [tasks, episodes].

    Cells of one depth run together, since they share batches. The deepest go first, so that
    the last, half-empty batches are cheap ones.
    """
    solver_configs = sorted(
        dict.fromkeys(cell.solver_config for cell in missing),
        key=lambda solver_config: -solver_config.nfe,
    )
    groups = [
        [pair for pair in missing.items() if pair[0].solver_config == solver_config]
        for solver_config in solver_configs
    ]
    episodes = next(iter(missing.values())).shape[1]
    for row, task in enumerate(tasks):
        for first, group in itertools.product(range(0, episodes, BLOCK), groups):
            block = range(first, min(first + BLOCK, episodes))
            for index, (cell, mask) in itertools.product(block, group):
                if mask[row, index]:
                    yield EpisodeJob(cell, episode(task, index))


def _for_an_arm(options: GridOptions) -> GridOptions:
    given = options.given_knobs()
    if "s" not in given:
        raise InputError("On a robot s is never a default. Give --s.")
    if options.ray or options.workers:
        raise InputError("There is one arm, so leave out --ray and --workers.")
    return options.model_copy(update={"delay": given.get("delay", (MEASURED,))})


def _read_phases(profile_path: Path) -> Phases:
    phases = Profile.read(profile_path).labeled_phases(profile_path.stem)
    if phases is None:
        raise InputError(f"{profile_path} has no [[phases]].")
    return phases
