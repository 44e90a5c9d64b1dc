"""Every episode of a grid, fixed before any of them runs."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from vlatune.control.scheduler import Setting
from vlatune.envs.base import EnvSpec, Episode
from vlatune.errors import InputError, choose
from vlatune.spec import Array, PolicySpec
from vlatune.sweep.options import MAX_CELLS, GridOptions
from vlatune.sweep.rollout import Job

MAX_EPISODES = 2_000_000
BLOCK = 500  # episodes that every cell finishes before any goes on


@dataclass(frozen=True)
class Plan:
    cells: tuple[Setting, ...]
    tasks: tuple[str, ...]
    episodes: int  # per task and cell
    seed: int
    distinct_starts: int  # per task

    @classmethod
    def make(cls, options: GridOptions, policy: PolicySpec, env: EnvSpec) -> Self:
        H = policy.horizon
        axes = (
            sorted(options.s or {policy.s, max(H // 2, 1), H}),
            sorted(options.N or {2, policy.N}),
            options.solver or [Setting.solver],
            options.noise or [Setting.noise],
        )
        if axes[0][-1] > H:
            raise InputError(
                f"s={axes[0][-1]} is longer than the policy's chunk of H={H} actions. "
                f"Choose s from 1 to {H}."
            )
        cells = tuple(itertools.islice(itertools.product(*axes), MAX_CELLS + 1))
        if len(cells) > MAX_CELLS:
            raise InputError(
                f"The grid is over the limit of {MAX_CELLS:,} cells. Sweep fewer values."
            )
        tasks = dict.fromkeys(task_named(name, env) for name in options.tasks or env.tasks)
        plan = cls(
            tuple(itertools.starmap(Setting, cells)),
            tuple(tasks),
            options.episodes or env.episodes,
            options.seed,
            min(env.starts or MAX_EPISODES, options.episodes or env.episodes),
        )
        if plan.size > MAX_EPISODES:
            raise InputError(
                f"The grid has {plan.size:,} episodes, over the limit of {MAX_EPISODES:,}. "
                "Lower --episodes or sweep fewer values."
            )
        return plan

    @property
    def size(self) -> int:
        return len(self.cells) * len(self.tasks) * self.episodes

    def starts(self) -> Array:
        """A number for each of a cell's episodes, task by task, equal where a start repeats."""
        task, index = np.indices((len(self.tasks), self.episodes)).reshape(2, -1)
        return task * self.distinct_starts + index % self.distinct_starts

    def jobs(
        self, missing: Mapping[Setting, Array], episode: Callable[[str, int], Episode]
    ) -> Iterator[Job]:
        """The episodes marked in each cell's mask [tasks, episodes].

        Cells of one depth run together, since they share batches. The deepest go first, so that
        the last, half-empty batches are cheap ones.
        """
        depths = sorted(dict.fromkeys(cell.depth for cell in missing), key=lambda d: -d.nfe)
        groups = [[cell for cell in missing if cell.depth == depth] for depth in depths]
        episodes = next(iter(missing.values())).shape[1]
        for row, task in enumerate(self.tasks):
            for first, group in itertools.product(range(0, episodes, BLOCK), groups):
                block = range(first, min(first + BLOCK, episodes))
                for index, cell in itertools.product(block, group):
                    if missing[cell][row, index]:
                        yield Job(cell, episode(task, index))


def task_named(name: str, env: EnvSpec) -> str:
    if name not in env.tasks and name.isdecimal() and int(name[:30]) < len(env.tasks):
        return env.tasks[int(name)]
    return choose("task", name, env.tasks, f"; or an index up to {len(env.tasks) - 1}")
