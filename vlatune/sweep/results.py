"""A grid's figures, all derived from its store."""

import dataclasses
import statistics
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlatune.analysis.conclusions import Interaction, interaction, verdict
from vlatune.analysis.intervals import inflation, success_rate
from vlatune.control.scheduler import Setting
from vlatune.spec import Array
from vlatune.sweep.plan import Plan
from vlatune.sweep.probe import latency_key, spread_key
from vlatune.sweep.store import Store


@dataclass(frozen=True)
class TaskResult:
    task: str
    episodes: int
    successes: int
    steps_to_success: float | None  # the mean, over solved episodes


@dataclass(frozen=True)
class CellResult:
    """docs/metrics.md defines each figure. Rates are fractions, and intervals are 95%."""

    s: int
    N: int
    solver: str
    noise: str
    episodes: int
    successes: int
    success: float
    success_ci: tuple[float, float]
    reward: float
    latency_ms: float
    ms_per_step: float
    nfe_per_step: float
    spread: float
    tasks: tuple[TaskResult, ...]


@dataclass(frozen=True)
class GridResult:
    run: Path
    cells: tuple[CellResult, ...]
    interaction: Interaction | None  # needs two values of s and two of N
    verdict: str
    protocol: Mapping[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {**dataclasses.asdict(self), "run": str(self.run)}


def summarise(store: Store, plan: Plan) -> GridResult:
    cells, starts = [], plan.starts()
    successes: dict[Setting, Array] = {}
    for cell in plan.cells:
        outcomes = store.outcomes(cell, plan.tasks, plan.episodes)
        successes[cell] = won = outcomes.success.ravel()
        rate = success_rate(int(won.sum()), won.size, inflation(won, starts))
        latency_ms = statistics.fmean(store.fact(latency_key(cell)))
        cells.append(
            CellResult(
                **dataclasses.asdict(cell),
                episodes=won.size,
                successes=int(won.sum()),
                success=rate.value,
                success_ci=(rate.low, rate.high),
                reward=float(outcomes.reward.mean()),
                latency_ms=latency_ms,
                ms_per_step=latency_ms / cell.s,
                nfe_per_step=cell.nfe_per_step,
                spread=store.fact(spread_key(cell)),
                tasks=tuple(map(_task_result, plan.tasks, outcomes.success, outcomes.steps)),
            )
        )
    return GridResult(
        store.folder,
        tuple(cells),
        interaction(successes, starts),
        verdict(successes, starts),
        store.fact("protocol"),
    )


def _task_result(task: str, solved: Array, steps: Array) -> TaskResult:
    mean_steps = float(steps[solved].mean()) if solved.any() else None
    return TaskResult(task, len(solved), int(solved.sum()), mean_steps)
