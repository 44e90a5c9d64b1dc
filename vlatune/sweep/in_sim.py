"""A run's episodes in a simulator."""

import logging
from collections.abc import Iterable, Iterator, Mapping

from vlatune.control.setting import Setting
from vlatune.envs.base import Episode
from vlatune.runs.episodes import EpisodeJob, EpisodeResult
from vlatune.runs.store import Store
from vlatune.spec import Array, Observation
from vlatune.sweep.env_changes import EnvChanges
from vlatune.sweep.forecast import forecast, format_duration
from vlatune.sweep.initial_states import InitialStates
from vlatune.sweep.probe import CalibrationSet, collect_observations
from vlatune.sweep.setup import EvalSetup
from vlatune.workers.executor import Executor
from vlatune.workers.pool import WorkerPool
from vlatune.workers.runner import EpisodeRunner

EPISODES, OBSERVATIONS = 4, 32  # of the probe
LARGE_EPISODES, LARGE_OBSERVATIONS = 2, 8  # each call of a large policy is dear

log = logging.getLogger("vlatune")


class SimEvaluator:
    """A `Player`."""

    def __init__(
        self, setup: EvalSetup, store: Store, executor: Executor, pool: WorkerPool
    ) -> None:
        self._setup, self._store, self._executor = setup, store, executor
        self._runner = EpisodeRunner(pool, setup.env.spec, executor.batcher)
        self._starts = InitialStates.stored(setup.env.spec, store)
        self._changes = EnvChanges(store, setup.env_arguments["name"], setup.cameras.values())
        if setup.is_own_env:
            self._changes.require_none(self._starts, pool, executor.spawn_worker, setup.policy)

    @property
    def partial_progress(self) -> float:
        return self._runner.partial_progress

    def gather(self, task: str) -> tuple[Observation, Array]:
        is_large = self._setup.policy.spec.large
        episodes, count = (
            (LARGE_EPISODES, LARGE_OBSERVATIONS) if is_large else (EPISODES, OBSERVATIONS)
        )
        self.prepare(task, episodes)
        first = [self.episode(task, index) for index in range(episodes)]
        obs, _, effort = collect_observations(self._setup.policy, self._runner, first, count)
        return obs, effort

    def validate(self, probe: CalibrationSet, cell: Setting) -> None:
        pass

    def prepare(self, task: str, count: int) -> None:
        if self._starts.extend(self._runner.pool, task, count):
            self._store.put_fact("starts", self._starts.kept)

    def episode(self, task: str, index: int) -> Episode:
        return self._starts.episode(task, index)

    def log_eta(self, probe: CalibrationSet, task: str, counts: Mapping[Setting, int]) -> None:
        self.prepare(task, 1)
        episodes = sum(counts.values())
        workers = min(len(self._runner.pool.slots), episodes)
        seconds = forecast(
            self._setup, self._executor, self._runner, probe, self.episode(task, 0), counts
        )
        log.info(
            "%s episodes to run on %d worker%s. Expected time: %s",
            *(f"{episodes:,}", workers, "s" * (workers != 1), format_duration(seconds)),
        )

    def run(self, jobs: Iterable[EpisodeJob]) -> Iterator[list[EpisodeResult]]:
        if prompt := self._changes.kept_prompt:
            jobs = (job._replace(prompt=prompt) for job in jobs)
        for records in self._runner.run(jobs):
            self._changes.note(records)
            yield records
