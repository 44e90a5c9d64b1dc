"""Runs episodes on a crew, and runs again those of a worker that is lost."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from vlatune.backends.batching import Batcher
from vlatune.envs.base import EnvSpec
from vlatune.runs.episodes import EpisodeJob, EpisodeResult
from vlatune.spec import Array
from vlatune.workers.pool import JobQueue, WorkerPool
from vlatune.workers.process import WorkerLostError

BATCHES_IN_FLIGHT = 4  # a worker; more would only fill the cache


class EpisodeRunner:
    """Each worker's thread waits for that worker's chunks while the other workers simulate."""

    def __init__(self, pool: WorkerPool, env: EnvSpec, batcher: Batcher) -> None:
        self.pool, self.batcher = pool, batcher
        self.lanes = min(env.lanes, BATCHES_IN_FLIGHT * batcher.size)
        self._partial_progress = dict.fromkeys(pool.slots, 0.0)

    @property
    def partial_progress(self) -> float:
        """The work done on episodes that have not ended."""
        return sum(self._partial_progress.values())

    def run(self, jobs: Iterable[EpisodeJob]) -> Iterator[list[EpisodeResult]]:
        """The records of `jobs`, round by round as they end."""
        job_queue = JobQueue(jobs)
        while job_queue:  # again if a machine was lost after the others had finished
            yield from self._deal(job_queue)

    def _deal(self, job_queue: JobQueue[EpisodeJob]) -> Iterator[list[EpisodeResult]]:
        """Like cards, but shifted each round: a worker gets some of every cell."""
        slots = self.pool.slots
        hands: dict[int, list[EpisodeJob]] = defaultdict(list)
        for card, job in enumerate(job_queue.take(self.lanes * len(slots))):
            hands[slots[(card + card // len(slots)) % len(slots)]].append(job)
        return self.pool.in_parallel(
            lambda slot: self._drive(slot, hands[slot], job_queue), list(hands)
        )

    def _drive(
        self, slot: int, fresh: list[EpisodeJob], job_queue: JobQueue[EpisodeJob]
    ) -> Iterator[list[EpisodeResult]]:
        lanes = self.lanes
        running = dict.fromkeys(fresh)  # an ordered set
        answers: list[Array] = []
        while running and not self.pool.closed:
            try:
                worker = self.pool.worker(slot)
                requests, records, self._partial_progress[slot] = worker.advance(answers, fresh)
                yield records
                for record in records:
                    del running[record.job]
                lanes = min(lanes + len(records), self.lanes)
                answers = self.batcher.answer(requests)
            except WorkerLostError as lost:
                # Only an episode that ran alone is to blame. Fewer lanes close in on it, and let
                # the others finish between the crashes of a flaky simulator.
                job_queue.requeue(running)
                alone = str(next(iter(running))) if len(running) == 1 else None
                lanes, running, answers = max(len(running) // 2, 1), {}, []
                self._partial_progress[slot] = 0.0
                self.pool.replace(slot, lost, alone)
            fresh = job_queue.take(max(lanes - len(running), 0) * self.pool.has_slot(slot))
            running |= dict.fromkeys(fresh)
