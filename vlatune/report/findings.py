"""Everything that a report says of one run, worked out from its store."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from vlatune.analysis.conclusions import Interaction, corners, interaction, label
from vlatune.analysis.intervals import Estimate, across, contrast
from vlatune.control.setting import KNOBS, Setting
from vlatune.spec import Array
from vlatune.sweep.results import CellResult, Ledger
from vlatune.sweep.store import Store

MOST_SHOWN = 8  # cells in a figure that has a line for each
ON_EVERY_RUN = ("out", "workers", "report")  # options that change no result


class Difference(NamedTuple):
    """A cell less its baseline, on the episodes that both have."""

    episodes: int
    rates: tuple[float, float]  # its own, and the baseline's
    gain: Estimate  # its interval holds for all of the baseline's comparisons at once
    tasks_worse: int
    tasks_better: int
    across_tasks: Estimate | None  # for other tasks like these


@dataclass(eq=False)
class Entry:
    """One cell."""

    cell: Setting
    result: CellResult
    name: str  # the knobs that set it apart
    ledger: Ledger
    difference: Difference | None = None

    @cached_property
    def maxima(self) -> Array:
        outcomes = self.ledger.outcomes(self.cell)
        return outcomes.reward[outcomes.stored]

    @cached_property
    def solved_by_step(self) -> Array:
        """The share of episodes solved within each number of steps, from 0."""
        outcomes, limit = self.ledger.outcomes(self.cell), self.ledger.about.max_steps
        counts = np.bincount(outcomes.steps[outcomes.success], minlength=limit + 1)
        return counts.cumsum() / self.result.episodes

    @cached_property
    def reward_by_step(self) -> Array:
        """The mean of the best reward so far. An episode that has ended keeps its own."""
        total, ended = np.zeros((2, self.ledger.about.max_steps + 1))
        for rewards in self.ledger.store.rewards(self.cell):
            best = np.maximum.accumulate(rewards)
            total[: len(best)] += best
            ended[len(best)] += best[-1]
        return (total + ended.cumsum())[:-1] / self.result.episodes

    @property
    def tasks(self) -> list[str]:
        return [task.task for task in self.result.tasks if task.episodes]

    @property
    def timings_ms(self) -> Sequence[float]:
        return self.ledger.facts.call(self.cell.stages[0].call).ms


class Contest(NamedTuple):
    """Cells at one delay, which is the robot's and not a choice."""

    entries: Sequence[Entry]
    baseline: Entry
    leader: Entry
    recommendation: str


class RunFindings:
    def __init__(self, store: Store) -> None:
        cells, tasks, episodes = store.extent()
        self.folder, self.protocol = store.folder, store.fact("protocol")
        self.commands = [one | {"text": _as_typed(one)} for one in store.commands()]
        order = store.fact("about")["tasks"]
        self.ledger = ledger = Ledger(store, [task for task in order if task in tasks], episodes)
        self.about = ledger.about
        cells.sort(key=lambda cell: (*(getattr(cell, knob) for knob in KNOBS[:-2]), str(cell)))
        names = [label(cell, cells) or str(cell) for cell in cells]
        if len(set(names)) < len(names):  # the same phases or selector, edited in between
            names = [f"{name} #{number}" for number, name in enumerate(names, start=1)]
        self.entries = [
            Entry(cell, ledger.summary(cell), name, ledger)
            for cell, name in zip(cells, names, strict=True)
        ]
        by_delay: dict[int | None, list[Entry]] = {}
        for entry in self.entries:
            by_delay.setdefault(None if entry.cell.is_measured else entry.cell.delay, []).append(
                entry
            )
        self.contests = [self._contest(entries) for entries in by_delay.values()]
        self.tuned = store.fact("tune")
        self._ends_with_tune = self.tuned and self.tuned["command"] == self.commands[-1]["id"]
        masks = [ledger.outcomes(cell).stored for cell in cells]
        self.is_even = all(np.array_equal(mask, masks[0]) for mask in masks)
        self.interaction = None
        if self.tuned:  # a race stops cells by their luck, so only a grid's own episodes count
            if found := store.fact("interaction"):
                self.interaction = Interaction(**found)
        elif square := corners(cells):
            self.interaction = interaction(*ledger.paired(square), cells)

    @property
    def recommendations(self) -> list[str]:
        if self._ends_with_tune:
            return [self.tuned["summary"]]
        earlier = [f"An earlier tune found: {self.tuned['summary']}"] if self.tuned else []
        return [*(contest.recommendation for contest in self.contests), *earlier]

    @cached_property
    def recommended(self) -> Entry:
        chosen = self._ends_with_tune and self.tuned["chosen"]
        matches = (entry for entry in self.entries if self.ledger.knobs(entry.cell) == chosen)
        return next(matches, self.contests[0].leader)

    @cached_property
    def shown(self) -> list[Entry]:
        """The recommended cell, the baseline and the best of the rest, in the table's order."""
        ranked = sorted(self.entries, key=lambda entry: -entry.result.success_ci[0])
        wanted = dict.fromkeys(
            e.cell for e in (self.recommended, self.contests[0].baseline, *ranked)
        )
        return [entry for entry in self.entries if entry.cell in list(wanted)[:MOST_SHOWN]]

    def families(self) -> dict[str, list[Entry]]:
        """The cells that differ only in s and N, by the values of their other knobs."""
        found: dict[str, list[Entry]] = {}
        cells = [entry.cell for entry in self.entries]
        for entry in self.entries:
            is_measured = entry.cell.is_measured
            name = label(entry.cell, cells, but=("s", "N", *["delay"] * is_measured))
            found.setdefault(name + " delay=measured" * is_measured, []).append(entry)
        return found

    def _contest(self, entries: Sequence[Entry]) -> Contest:
        def distance(entry: Entry) -> tuple[int, float]:
            ratios = entry.cell.s / self.about.s, entry.cell.N / self.about.N
            return entry.cell.unusual_knobs, sum(abs(math.log(ratio)) for ratio in ratios)

        baseline = min(entries, key=distance)
        for entry in entries:
            if entry is not baseline:
                entry.difference = self._difference(entry.cell, baseline.cell, len(entries) - 1)
        paired = [entry for entry in entries if entry.difference or entry is baseline]
        leader = max(paired, key=_standing)
        role = "the default" if distance(baseline) == (0, 0) else "the cell nearest the default"
        return Contest(entries, baseline, leader, _recommend(leader, baseline, role, entries))

    def _difference(self, cell: Setting, baseline: Setting, comparisons: int) -> Difference | None:
        ours, theirs = self.ledger.outcomes(cell), self.ledger.outcomes(baseline)
        if not (shared := ours.stored & theirs.stored).any():
            return None
        pairs = np.stack([ours.success[shared], theirs.success[shared]])
        gain = contrast(pairs, (1, -1), comparisons, self.ledger.starts[shared])
        gaps, has_any = ours.success.astype(float) - theirs.success, shared.any(axis=1)
        by_task = gaps[has_any].mean(axis=1, where=shared[has_any])
        worse, better = int((by_task < 0).sum()), int((by_task > 0).sum())
        rates = tuple(pairs.mean(axis=1).tolist())
        return Difference(int(shared.sum()), rates, gain, worse, better, across(by_task))


def _standing(entry: Entry) -> tuple[bool, float, float]:
    """By the paired gain, less the doubt: cells may have run on easier tasks, or on fewer."""
    gain, low, _ = entry.difference.gain if entry.difference else (0, 0, 0)
    doubt = entry.result.success - entry.result.success_ci[0]
    return low > 0, gain - doubt, -entry.result.ms_per_step


def _recommend(leader: Entry, baseline: Entry, role: str, entries: Sequence[Entry]) -> str:
    ours, theirs, cells = leader.result, baseline.result, len(entries)
    if not (found := leader.difference):
        low, high = ours.success_ci
        rate = (
            f"solved {ours.success:.1%} of {ours.episodes:,} episodes "
            f"(95% interval {low * 100:.1f} to {high * 100:.1f})"
        )
        if not any(entry.difference for entry in entries):
            return f"{leader.cell} {rate}. No other cell has run the same episodes."
        return f"Keep {role}, {leader.cell}: it {rate}, and no cell was shown to do better."
    gain, low, high = found.gain
    opening = (
        f"Use {leader.cell}. It" if low > 0 else f"We cannot tell the best cell. {leader.cell}"
    )
    allowing = f", allowing for {cells - 1} comparisons" * (cells > 2)
    shared = [task for task in leader.tasks if task in baseline.tasks]
    only = f" Both have run only {', '.join(shared)}." * (leader.tasks != baseline.tasks)
    return (
        f"{opening} solved {found.rates[0]:.1%} of {found.episodes:,} episodes against "
        f"{found.rates[1]:.1%} for {role}, {baseline.cell}: "
        f"{gain * 100:+.1f} pp (95% interval {low * 100:+.1f} to {high * 100:+.1f}{allowing}). "
        f"It takes {ours.ms_per_step:.3g} ms a step against {theirs.ms_per_step:.3g}.{only}"
    )


def _as_typed(command: Mapping[str, Any]) -> str:
    words = ["vlatune", command["name"]]
    for key, value in command["options"].items():
        if isinstance(value, dict):
            value = [f"{ours}={theirs}" for ours, theirs in value.items()]
        if key not in ON_EVERY_RUN and value != []:
            text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            words += [f"--{key.replace('_', '-')}", text]
    return shlex.join(words)


def protocol_differences(runs: Sequence[RunFindings]) -> dict[str, list[Any]]:
    """What differs between the runs, besides their policies."""
    stated = [
        {**run.protocol, "tasks": ", ".join(run.recommended.tasks)}
        | {"delay": "measured" if run.recommended.cell.is_measured else run.recommended.cell.delay}
        | dict.fromkeys(("checkpoint", "horizon", "cameras"))
        for run in runs
    ]
    keys = dict.fromkeys(key for protocol in stated for key in protocol)
    values = {key: [protocol.get(key) for protocol in stated] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}
