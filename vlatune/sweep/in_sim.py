"""A run's episodes in a simulator."""

import logging
from collections.abc import Iterable, Iterator, Mapping

from vlatune.control.setting import Setting
from vlatune.envs.base import Episode
from vlatune.runs.episodes import Job, Record
from vlatune.runs.store import Store
from vlatune.spec import Array, Observation
from vlatune.sweep.env_changes import EnvChanges
from vlatune.sweep.forecast import forecast, in_words
from vlatune.sweep.initial_states import Starts
from vlatune.sweep.probe import Probe, gather
from vlatune.sweep.setup import Pairing
from vlatune.workers.executor import Site
from vlatune.workers.pool import Crew
from vlatune.workers.runner import Runner

EPISODES, OBSERVATIONS = 4, 32  # of the probe
LARGE_EPISODES, LARGE_OBSERVATIONS = 2, 8  # each call of a large policy is dear

log = logging.getLogger("vlatune")


class Simulation:
    """A `Player`."""

    def __init__(self, pairing: Pairing, store: Store, site: Site, crew: Crew) -> None:
        self._pairing, self._store, self._site = pairing, store, site
        self._runner = Runner(crew, pairing.env.spec, site.batcher)
        self._starts = Starts.stored(pairing.env.spec, store)
        self._changes = EnvChanges(store, pairing.env_arguments["name"], pairing.cameras.values())
        if pairing.is_own_env:
            self._changes.require_none(self._starts, crew, site.hire, pairing.policy)

    @property
    def underway(self) -> float:
        return self._runner.underway

    def gather(self, task: str) -> tuple[Observation, Array]:
        is_large = self._pairing.policy.spec.large
        episodes, count = (
            (LARGE_EPISODES, LARGE_OBSERVATIONS) if is_large else (EPISODES, OBSERVATIONS)
        )
        self.prepare(task, episodes)
        first = [self.episode(task, index) for index in range(episodes)]
        obs, _, effort = gather(self._pairing.policy, self._runner, first, count)
        return obs, effort

    def admit(self, probe: Probe, cell: Setting) -> None:
        pass

    def prepare(self, task: str, count: int) -> None:
        if self._starts.extend(self._runner.crew, task, count):
            self._store.put_fact("starts", self._starts.kept)

    def episode(self, task: str, index: int) -> Episode:
        return self._starts.episode(task, index)

    def announce(self, probe: Probe, task: str, counts: Mapping[Setting, int]) -> None:
        self.prepare(task, 1)
        episodes = sum(counts.values())
        workers = min(len(self._runner.crew.seats), episodes)
        seconds = forecast(
            self._pairing, self._site, self._runner, probe, self.episode(task, 0), counts
        )
        log.info(
            "%s episodes to run on %d worker%s. Expected time: %s",
            *(f"{episodes:,}", workers, "s" * (workers != 1), in_words(seconds)),
        )

    def run(self, jobs: Iterable[Job]) -> Iterator[list[Record]]:
        if prompt := self._changes.kept_prompt:
            jobs = (job._replace(prompt=prompt) for job in jobs)
        for records in self._runner.run(jobs):
            self._changes.note(records)
            yield records
