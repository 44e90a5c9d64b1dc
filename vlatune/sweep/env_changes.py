"""Whether a user's environment is still the one that a run's episodes were played in.

The protocol covers its source. Three checks cover whatever else it depends on: the hashes of the
data files that it read, how its first episodes began, and a replay of a few stored episodes.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlatune.backends.base import Backend
from vlatune.envs.base import Episode
from vlatune.runs.episodes import EpisodeResult
from vlatune.runs.store import Store
from vlatune.spec import Observation
from vlatune.sweep.env_replay import REPLAYED_STEPS, Check, Replay, replay_start
from vlatune.sweep.initial_states import InitialStates
from vlatune.sweep.probe import RAN_UNINSTRUCTED, depends_on_instruction
from vlatune.workers.pool import WorkerHandle, WorkerPool
from vlatune.workers.rollout import CHECKED_EPISODES

FACT = "environment's inputs"
MAX_CHECKS = 32
ROUNDING = 1e-4
SHADE_ROUNDING = 2.0  # of a frame's mean colour, out of 255; renderers differ a little

log = logging.getLogger("vlatune")


class EnvChanges:
    def __init__(self, store: Store, env_name: str, cameras: Iterable[str]) -> None:
        self._store = store
        self._cameras = tuple(dict.fromkeys(cameras))
        # Files are named from the environment's own folder, so that a project may move.
        file = env_name.rpartition(":")[0]
        self._folder = Path(file).parent if file.endswith(".py") else Path.cwd()
        self._noted: set[tuple[str, bool]] = set()
        self._known: dict[str, Any] = store.fact(FACT) or {"files": {}, "starts": {}, "prompt": ""}

    @property
    def kept_prompt(self) -> str:
        """The --prompt of a run that began before its environment's own instruction was read."""
        return self._known["prompt"]

    def note(self, records: Sequence[EpisodeResult]) -> None:
        """Keep what these episodes show of the environment."""
        files = self._known["files"]
        starts = self._known["starts"]
        is_news = False
        for record in records:
            for path, is_input in record.files.items() - self._noted:
                self._noted.add((path, is_input))
                name = self._name_of(Path(path))
                if name not in files or (files[name] and not is_input):
                    files[name] = _file_hash(Path(path)) if is_input else None
                    is_news = True
            if record.start and _key(record.job.episode) not in starts:
                starts[_key(record.job.episode)] = record.start
                is_news = True
        if is_news:
            self._store.put_fact(FACT, self._known)

    def require_none(
        self,
        starts: InitialStates,
        pool: WorkerPool,
        spawn_worker: Callable[[int], WorkerHandle],
        policy: Backend,
    ) -> None:
        """Refuse to add to a run whose environment has changed."""
        if not self._store.has_episodes():
            return
        for name, before in self._known["files"].items():
            if before and _file_hash(self._folder / name) not in (before, None):
                raise self._store.differs(
                    f"the environment reads {self._folder / name}, which has changed"
                )
        checks = self._checks(starts)
        replays = dict(pool.map(replay_start, list(checks)))
        if self._store.fact(FACT) is None:
            self._require_seen_rightly(replays[next(iter(checks))], policy)
        unsteady: set[str] = set()
        for check, success in checks.items():
            replay = replays[check]
            start = self._known["starts"].setdefault(_key(check.episode), replay.start)
            stored = Replay(start, np.frombuffer(check.rewards, "<f8").tolist(), success)
            if changes := _differences(stored, replay) - unsteady:
                unsteady |= _unsteady(spawn_worker, check, replay)
                if changes - unsteady:
                    raise self._store.differs(
                        f"episode {check.episode.index} of {check.episode.task} now "
                        f"{min(changes - unsteady)}, so the environment, or something that it "
                        "reads, has changed"
                    )
        if unsteady:
            log.warning("The environment does not repeat itself, so a change could go unseen.")
        self._store.put_fact(FACT, self._known)

    def _checks(self, starts: InitialStates) -> dict[Check, bool]:
        """The first episodes of each task, with their outcomes. A solved one shows the most."""
        chosen: dict[tuple[str, int], Any] = {}
        for cell, task, index, success in self._store.listing():
            if chosen and index >= CHECKED_EPISODES:
                break
            if success or (task, index) not in chosen:
                chosen[task, index] = cell, success
        checks = {}
        for (task, index), (cell, success) in list(chosen.items())[:MAX_CHECKS]:
            traces = self._store.traces(cell, task, index)
            checks[Check(starts.episode(task, index), self._cameras, *traces)] = success
        return checks

    def _require_seen_rightly(self, replay: Replay, policy: Backend) -> None:
        """For a run from version 0.1.0, which read less of a Gymnasium environment."""
        if replay.once_misread:
            raise self._store.differs(
                f"its policy was shown render()'s picture in place of the camera "
                f"{replay.once_misread[0]!r}, so its episodes are wrong"
            )
        prompt = self._store.fact("protocol")["prompt"]
        seen = Observation.from_arrays(self._store.arrays("probe") or {})
        if replay.finds_instruction and set(seen.prompt or ()) == {prompt}:
            if not prompt and depends_on_instruction(policy, seen, replay.start["prompt"]):
                raise self._store.differs(RAN_UNINSTRUCTED)
            self._known["prompt"] = prompt

    def _name_of(self, path: Path) -> str:
        return str(path.relative_to(self._folder) if path.is_relative_to(self._folder) else path)


def _unsteady(spawn_worker: Callable[[int], WorkerHandle], check: Check, first: Replay) -> set[str]:
    """What differs even between two replays: in another process, or with more steps rendered."""
    with WorkerPool(spawn_worker, 1) as pool:
        ((_, second),) = pool.map(replay_start, [check._replace(renders=True)])
    return _differences(first, second)


def _differences(before: Replay, now: Replay) -> set[str]:
    has_same_rewards = _is_close(before.rewards[:REPLAYED_STEPS], now.rewards, ROUNDING)
    has_same_end = now.success in (None, before.success)
    holds = {
        "has another instruction": before.start["prompt"] == now.start["prompt"],
        "begins in another state": _is_close(before.start["state"], now.start["state"], ROUNDING),
        "begins with another picture": _is_close(
            before.start["shades"], now.start["shades"], SHADE_ROUNDING
        ),
        "goes differently under the same actions": has_same_rewards and has_same_end,
    }
    return {change for change, is_same in holds.items() if not is_same}


def _is_close(before: Any, now: Any, margin: float) -> bool:
    return np.shape(before) == np.shape(now) and np.allclose(before, now, ROUNDING, margin)


def _key(episode: Episode) -> str:
    return f"{episode.task} {episode.index}"


def _file_hash(path: Path) -> str | None:
    if not os.path.isfile(path) or not os.access(path, os.R_OK):  # noqa: PTH113  never raises
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
