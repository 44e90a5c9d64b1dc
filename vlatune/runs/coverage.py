"""Which episodes a run's commands asked for, and which of the stored ones may be counted.

Episodes run side by side, and a success ends one early. So while a command is under way, or after
it was stopped, the store holds more successes than its share. Those must wait to be counted.
"""

import dataclasses
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from vlatune.control.setting import Setting
from vlatune.envs.base import EnvSpec, task_named
from vlatune.runs.metadata import RunInfo, RunMetadata
from vlatune.runs.store import Outcomes, Store
from vlatune.spec import Array
from vlatune.stats.race import is_for_the_race

PREFIX = "asked "  # of a request's name among the store's arrays
BATCH = 50  # so many episodes take about as long whichever of them succeed


class EpisodeRequest(NamedTuple):
    """A whole grid, a round of a race, or a confirmation."""

    command: int
    tasks: Sequence[str]
    indices: Mapping[Setting, Array]  # each cell's episodes, the same for every task
    is_one_at_a_time: bool  # as on an arm, where no episode overtakes another

    def save(self, store: Store, kind: str) -> None:
        """In place of the same request by an earlier command of this `kind`."""
        cells = [json.dumps(cell.stored()) for cell in self.indices]
        wanted = np.zeros((len(cells), max(one[-1] for one in self.indices.values()) + 1), bool)
        for row, indices in zip(wanted, self.indices.values(), strict=True):
            row[indices] = True
        digest = hashlib.sha256(json.dumps([cells, self.tasks]).encode() + wanted.tobytes())
        arrays: dict[str, Any] = {"cells": cells, "tasks": self.tasks, "wanted": wanted}
        arrays |= {"command": self.command, "one_at_a_time": self.is_one_at_a_time}
        store.put_arrays(f"{PREFIX}{kind} {digest.hexdigest()[:16]}", arrays)


@dataclass(frozen=True)
class Coverage:
    is_complete: bool
    missing: int  # episodes that were asked for and are not stored
    tasks: Sequence[str]  # that were asked for, in the environment's order
    tasks_unfinished: Sequence[str]
    waiting: Mapping[tuple[Setting, str], set[int]]  # stored episodes that do not count yet


def coverage_of(store: Store) -> Coverage:
    about = RunMetadata(store).about()
    requests = requests_of(store)
    missing: dict[tuple[Setting, str], set[int]] = {}
    waiting: dict[tuple[Setting, str], set[int]] = {}
    counted = []
    tunes = {command["id"] for command in store.commands() if command["name"] == "tune"}
    open_tunes = {one for one in tunes if one > _last_finished_tune(store)}
    for request in requests:
        # A tune asks for a profile, so one that finishes settles what earlier ones left.
        is_owed = request.command not in tunes - open_tunes
        found = _outcomes(store, request)
        whole_tasks = _leading(np.all([one.stored.all(axis=1) for one in found.values()], axis=0))
        for cell, outcomes in found.items():
            indices = request.indices[cell]
            counts = _countable(outcomes, whole_tasks, about.max_steps, request.is_one_at_a_time)
            for task, stored, is_counted in zip(
                request.tasks, outcomes.stored, counts, strict=True
            ):
                counted.append(((cell, task), indices[is_counted]))
                early = indices[stored & ~is_counted]
                waiting.setdefault((cell, task), set()).update(early.tolist())
                if is_owed:
                    missing.setdefault((cell, task), set()).update(indices[~stored].tolist())
    for key, indices in counted:
        waiting[key].difference_update(indices.tolist())
    asked = {task for request in requests for task in request.tasks}
    unfinished = {task for (_, task), indices in missing.items() if indices}
    # A tune that stopped between two rounds has every episode that it had asked for by then.
    is_tuning = any(request.command in open_tunes for request in requests)
    return Coverage(
        is_complete=not unfinished and not is_tuning,
        missing=sum(map(len, missing.values())),
        tasks=[task for task in about.tasks if task in asked],
        tasks_unfinished=[task for task in about.tasks if task in unfinished],
        waiting=waiting,
    )


def seen_by_grids(store: Store) -> dict[Setting, int]:
    """For each cell that a grid has shown, one more than the highest index that it ran."""
    grids = {command["id"] for command in store.commands() if command["name"] == "grid"}
    seen: dict[Setting, int] = {}
    for request in requests_of(store):
        if request.command in grids:
            for cell, outcomes in _outcomes(store, request).items():
                if len(stored := request.indices[cell][outcomes.stored.any(axis=0)]):
                    seen[cell] = max(seen.get(cell, 0), int(stored[-1]) + 1)
    return seen


def requests_of(store: Store) -> list[EpisodeRequest]:
    requests = []
    for arrays in store.arrays_named(PREFIX):
        cells = (Setting.from_stored(json.loads(text)) for text in arrays["cells"])
        indices = dict(zip(cells, map(np.flatnonzero, arrays["wanted"]), strict=True))
        tasks = arrays["tasks"].tolist()
        requests.append(
            EpisodeRequest(int(arrays["command"]), tasks, indices, bool(arrays["one_at_a_time"]))
        )
    for command in store.commands():
        if not command.get("saves_requests"):
            requests += _inferred(store, command)
    return requests


def _countable(
    outcomes: Outcomes, whole_tasks: int, max_steps: int, is_one_at_a_time: bool
) -> Array:
    """Of one cell's episodes in a request, [tasks, n], which start in that order.

    Those before the first gap are not a fair sample: the gap is most likely a failure. But an
    episode that ran to the step limit shows that all before it had the time to end either way.
    """
    unbroken = _leading(outcomes.stored.ravel())
    count = unbroken
    if not is_one_at_a_time:
        at_limit = np.flatnonzero(outcomes.steps.ravel()[:unbroken] >= max_steps)
        in_whole_tasks = whole_tasks * outcomes.stored.shape[1]
        count = max(int(at_limit.max(initial=0)), in_whole_tasks, unbroken // BATCH * BATCH)
    return np.arange(outcomes.stored.size).reshape(outcomes.stored.shape) < count


def _leading(flags: Array) -> int:
    """How many are true before the first that is false."""
    return int(np.logical_and.accumulate(flags).sum())


def _outcomes(store: Store, request: EpisodeRequest) -> dict[Setting, Outcomes]:
    found = {}
    for cell, indices in request.indices.items():
        outcomes = store.outcomes(cell, request.tasks, int(indices[-1]) + 1)
        found[cell] = Outcomes(*(part[:, indices] for part in outcomes))
    return found


def _last_finished_tune(store: Store) -> int:
    return (store.fact("tune") or {}).get("command", 0)


def _inferred(store: Store, command: Mapping[str, Any]) -> Iterator[EpisodeRequest]:
    """Version 0.1.0 saved no requests, so they are worked out from its options and episodes."""
    if not (highest := store.highest_indices(command["id"])):
        return
    about = RunMetadata(store).about()
    options = command["options"]
    env = EnvSpec(0, 1, about.max_steps, tasks=tuple(about.tasks))
    names = options.get("tasks") or about.tasks
    tasks = list(dict.fromkeys(task_named(name, env) for name in names))
    is_on_an_arm = (store.fact("env") or {}).get("name") == "franka"
    if command["name"] == "grid":
        indices = np.arange(options.get("episodes") or max(highest.values()) + 1)
        cells = _whole_grid(list(highest), options, about, store.fact("protocol")["horizon"])
        yield EpisodeRequest(command["id"], tasks, dict.fromkeys(cells, indices), is_on_an_arm)
    elif command["id"] > _last_finished_tune(store):
        for cell, last in highest.items():
            indices = np.arange(last + 1)
            races = is_for_the_race(indices, about.starts)
            yield EpisodeRequest(
                command["id"], tasks, {cell: indices[races == races[last]]}, is_on_an_arm
            )


def _whole_grid(
    begun: Sequence[Setting], options: Mapping[str, Any], about: RunInfo, horizon: int
) -> list[Setting]:
    """With the cells at the other s and N, which a grid that was stopped may not have reached."""
    all_s = options.get("s") or {about.s, max(horizon // 2, 1), horizon}
    all_N = options.get("N") or ({about.N} if "N" in about.fixed else {2, about.N})
    others = (
        dataclasses.replace(cell, s=s, N=N)
        for cell, s, N in itertools.product(begun, all_s, all_N)
        if not cell.is_measured  # each has a delay of its own
    )
    return list(dict.fromkeys([*begun, *others]))
