"""A report's figures as JSON and CSV."""

import csv
import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlatune.report.findings import CellRow, RunReport, protocol_differences
from vlatune.report.standings import paired

FORMULA_STARTS = ("=", "+", "-", "@")


def as_json(runs: Sequence[RunReport]) -> dict[str, Any]:
    return {
        "runs": [
            {
                "run": str(run.folder),
                "model": run.about.model,
                "complete": run.is_complete,
                "tasks_not_run": run.tasks_not_run,
                "recommendations": run.recommendations,
                "cells": [dataclasses.asdict(one.result) | _difference(one) for one in run.entries],
                "interaction": run.interaction and dataclasses.asdict(run.interaction),
                "tune": run.tuned,
                "protocol": run.protocol,
                "fingerprint": run.run_results.store.fact("fingerprint"),
                "commands": run.commands,
            }
            for run in runs
        ],
        "paired": paired(runs),
        "protocol_differences": protocol_differences(runs),
    }


def write_csvs(folder: Path, runs: Sequence[RunReport]) -> None:
    for name, rows in {"cells": _cell, "tasks": _tasks, "episodes": _episodes}.items():
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer, is_first = csv.writer(file), True
            for run in runs:
                for entry in run.entries:
                    cell = {"run": str(run.folder), **run.run_results.knobs(entry.cell)}
                    header, values = rows(entry)
                    writer.writerows([[*cell, *header]] * is_first)
                    start, is_first = list(map(_inert, cell.values())), False
                    writer.writerows([*start, *row] for row in values)


def _cell(entry: CellRow) -> tuple[Sequence[str], Iterable[Sequence[Any]]]:
    figures: dict[str, Any] = {}
    for key, value in (vars(entry.result) | _difference(entry)).items():
        if key.endswith("_ci"):
            edges = zip(("low", "high"), value or (None, None), strict=True)
            figures |= {f"{key[:-2]}{side}": edge for side, edge in edges}
        elif key not in (*entry.cell.knobs(), "tasks"):
            figures[key] = _inert(value)
    return list(figures), [list(figures.values())]


def _tasks(entry: CellRow) -> tuple[Sequence[str], Iterable[Sequence[Any]]]:
    tasks = [vars(task) for task in entry.result.tasks]
    return list(tasks[0]), [list(map(_inert, task.values())) for task in tasks]


def _episodes(entry: CellRow) -> tuple[Sequence[str], Iterator[Sequence[Any]]]:
    stored, success, reward, steps = entry.run_results.outcomes(entry.cell)
    rows, indices = np.nonzero(stored)
    names = list(map(_inert, entry.run_results.tasks))
    columns = (
        part.tolist() for part in (indices, success[stored] * 1, reward[stored], steps[stored])
    )
    header = ("task", "episode", "success", "reward", "steps")
    return header, zip((names[row] for row in rows), *columns, strict=True)


def _difference(entry: CellRow) -> dict[str, Any]:
    keys = ("gain", "gain_ci", "tasks_worse", "tasks_better", "gain_across_tasks_ci")
    if not (found := entry.difference):
        return dict.fromkeys(keys)
    wider = found.across_tasks and found.across_tasks[1:]
    values = (found.gain.value, found.gain[1:], found.tasks_worse, found.tasks_better, wider)
    return dict(zip(keys, values, strict=True))


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, dict):
        return json.dumps(value)
    is_risky = isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS)
    return f"'{value}" if is_risky else value
