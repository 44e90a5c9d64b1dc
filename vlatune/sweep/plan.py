"""Every episode of a grid, fixed before any of them runs."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vlatune.backends.base import Backend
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
    """The product of `axes`. A measured delay is 1 until it has been measured."""
    spec = policy.spec
    policy.refuse_unsupported(axes.model_dump())
    values: tuple[Sequence[Any], ...] = (
        sorted(axes.s or set(default_s(spec).values())),
        sorted(axes.N or ({spec.N} if "N" in spec.fixed else {2, spec.N})),
        axes.solver or [Setting.solver],
        axes.noise or [Setting.noise],
        axes.delay or [Setting.delay],
        axes.join or [Setting.join],
        axes.K or [Setting.K],
        [absolute_code_ref(name) for name in axes.select or [Setting.select]],
        [
            None if name.strip().lower() == "none" else absolute_code_ref(name)
            for name in axes.correct or ["none"]
        ],
        [_read_phases(name) for name in axes.phases or ["none"]],
    )
    combinations = list(itertools.islice(itertools.product(*values), MAX_CELLS + 1))
    if len(combinations) > MAX_CELLS:
        raise InputError(f"The grid is over the limit of {MAX_CELLS:,} cells. Sweep fewer values.")
    if axes.select and max(values[6]) == 1:
        raise InputError("--select chooses among candidates, so it needs --K above 1.")
    if MEASURED in values[4] and spec.rate_hz is None:
        raise InputError("--delay measured needs the control rate. State rate_hz in the card.")
    cells, hashes = dict[Setting, None](), dict[tuple[str | None, ...], str]()
    for s, N, solver, noise, delay, join, K, select, correct, phases in combinations:
        steps, select = 1 if delay == MEASURED else delay, select if K > 1 else Setting.select
        cell = Setting(
            s, N, solver, noise, steps, join, K, select, correct, phases, delay == MEASURED
        )
        policy.require_runnable(cell)
        if (names := Hooks.names(cell)) not in hashes:
            hashes[names] = Hooks.of(cell).source_hash()
        cells[dataclasses.replace(cell, code=hashes[names])] = None
    return tuple(cells)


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
    if not options.s:
        raise InputError("On a robot s is never a default. Give --s.")
    if options.ray or options.workers:
        raise InputError("There is one arm, so leave out --ray and --workers.")
    return options.model_copy(update={"delay": options.delay or (MEASURED,)})


def _read_phases(name: str) -> Phases | None:
    if name.strip().lower() == "none":
        return None
    if phases := Profile.read(path := Path(name.strip())).named_phases(path.stem):
        return phases
    raise InputError(f"{name} has no [[phases]].")
