"""Everything that a report says of one run, worked out from its store."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from vlatune.control.setting import Setting
from vlatune.runs.comparison import Difference, RunComparison, tasks_of
from vlatune.runs.results import CellResult, RunResults
from vlatune.runs.store import Store
from vlatune.spec import Array
from vlatune.stats.interaction import Interaction, corners, distinguishing_knobs, interaction
from vlatune.stats.race import shrunk_rates

MOST_SHOWN = 8  # cells in a figure that has a line for each
ON_EVERY_RUN = ("out", "workers", "report")  # options that change no result


@dataclass(eq=False)
class CellRow:
    """One cell."""

    cell: Setting
    result: CellResult
    name: str  # the knobs that set it apart
    run_results: RunResults
    difference: Difference | None = None

    @cached_property
    def maxima(self) -> Array:
        outcomes = self.run_results.outcomes(self.cell)
        return outcomes.reward[outcomes.stored]

    @cached_property
    def solved_by_step(self) -> Array:
        """The share of episodes solved within each number of steps, from 0."""
        outcomes, limit = self.run_results.outcomes(self.cell), self.run_results.about.max_steps
        counts = np.bincount(outcomes.steps[outcomes.success], minlength=limit + 1)
        return counts.cumsum() / self.result.episodes

    @cached_property
    def reward_by_step(self) -> Array:
        """The mean of the best reward so far. An episode that has ended keeps its own."""
        total, ended = np.zeros((2, self.run_results.about.max_steps + 1))
        for rewards in self.run_results.rewards(self.cell):
            best = np.maximum.accumulate(rewards)
            total[: len(best)] += best
            ended[len(best)] += best[-1]
        return (total + ended.cumsum())[:-1] / self.result.episodes

    @property
    def tasks(self) -> list[str]:
        return tasks_of(self.result)

    @property
    def timings_ms(self) -> Sequence[float]:
        return self.run_results.facts.call(self.cell.phase_settings[0].call).ms


class RunReport:
    def __init__(self, store: Store) -> None:
        self.folder, self.protocol = store.folder, store.fact("protocol")
        self.commands = [one | {"text": _as_typed(one)} for one in store.commands()]
        run = RunComparison(store)
        self.run_results = run_results = run.run_results
        self.about = run_results.about
        self.delay_groups = run.delay_groups
        self.is_complete = run.coverage.is_complete
        self.unfinished_note = run.unfinished_note
        self.tasks_not_run = run.tasks_not_run
        cells = list(run.results)
        names = [distinguishing_knobs(cell, cells) or str(cell) for cell in cells]
        if len(set(names)) < len(names):  # the same phases or selector, edited in between
            names = [f"{name} #{number}" for number, name in enumerate(names, start=1)]
        self.entries = [
            CellRow(cell, run.results[cell], name, run_results, run.differences.get(cell))
            for cell, name in zip(cells, names, strict=True)
        ]
        self.tuned = store.fact("tune")
        self._ends_with_tune = self.tuned and self.tuned["command"] == self.commands[-1]["id"]
        masks = [run_results.outcomes(cell).stored for cell in cells]
        self.is_even = all(np.array_equal(mask, masks[0]) for mask in masks)
        self.interaction = None
        if any(command["name"] == "tune" for command in self.commands):
            # A race stops cells by their luck, so only a grid's own episodes count.
            if found := store.fact("interaction"):
                self.interaction = Interaction(**found)
        elif cells and (square := corners(cells)):
            self.interaction = interaction(*run_results.paired(square), cells)

    @property
    def recommendations(self) -> list[str]:
        note = [self.unfinished_note] if self.unfinished_note else []
        if self._ends_with_tune:
            return [*note, self.tuned["summary"]]
        earlier = [f"An earlier tune found: {self.tuned['summary']}"] if self.tuned else []
        return [*note, *(delay_group.recommendation for delay_group in self.delay_groups), *earlier]

    @cached_property
    def recommended(self) -> CellRow:
        """What a tune's profile holds, or else the leading cell. There must be entries."""
        chosen = self._ends_with_tune and self.tuned["chosen"]
        matches = [entry for entry in self.entries if self.run_results.knobs(entry.cell) == chosen]
        leaders = [entry for entry in self.entries if entry.cell == self.delay_groups[0].leader]
        return (matches or leaders)[0]

    @cached_property
    def ranked(self) -> list[CellRow]:
        """The best first."""
        counts = [(entry.result.successes, entry.result.episodes) for entry in self.entries]
        order = np.argsort(-shrunk_rates(*np.transpose(counts)), kind="stable")
        return [self.entries[number] for number in order]

    @cached_property
    def shown(self) -> list[CellRow]:
        """The recommended cell, the baseline and the best of the rest, in the table's order."""
        ranked = (entry.cell for entry in self.ranked)
        wanted = list(
            dict.fromkeys([self.recommended.cell, self.delay_groups[0].baseline, *ranked])
        )
        return [entry for entry in self.entries if entry.cell in wanted[:MOST_SHOWN]]

    def families(self) -> dict[str, list[CellRow]]:
        """The cells that differ only in s and N, by the values of their other knobs."""
        found: dict[str, list[CellRow]] = {}
        cells = [entry.cell for entry in self.entries]
        for entry in self.entries:
            is_measured = entry.cell.is_measured
            name = distinguishing_knobs(entry.cell, cells, but=("s", "N", *["delay"] * is_measured))
            found.setdefault(name + " delay=measured" * is_measured, []).append(entry)
        return found


def _as_typed(command: Mapping[str, Any]) -> str:
    words = ["vlatune", command["name"]]
    for key, value in command["options"].items():
        if isinstance(value, dict):
            value = [f"{ours}={theirs}" for ours, theirs in value.items()]
        if key in ON_EVERY_RUN or value == [] or value is False:
            continue
        words.append(f"--{key.replace('_', '-')}")
        if value is not True:  # a flag takes no value
            words.append(",".join(map(str, value)) if isinstance(value, list) else str(value))
    return shlex.join(words)


def protocol_differences(runs: Sequence[RunReport]) -> dict[str, list[Any]]:
    """What differs between the runs, besides their policies."""
    stated = [
        {**run.protocol, "tasks": ", ".join(run.recommended.tasks)}
        | {"delay": "measured" if run.recommended.cell.is_measured else run.recommended.cell.delay}
        | dict.fromkeys(("checkpoint", "horizon", "cameras"))
        for run in runs
        if run.entries
    ]
    if len(stated) < len(runs):
        return {}
    keys = dict.fromkeys(key for protocol in stated for key in protocol)
    values = {key: [protocol.get(key) for protocol in stated] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}
