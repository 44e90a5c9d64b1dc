"""Runs episodes on worker processes, and runs again those of a worker that is lost."""

import itertools
import logging
import queue
import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Self

from vlatune.envs.base import EnvSpec
from vlatune.errors import RunError
from vlatune.spec import Array
from vlatune.sweep.batching import Batcher
from vlatune.sweep.rollout import Brief, Job, Record
from vlatune.sweep.worker import Worker, WorkerLostError

MAX_ATTEMPTS = 5
BATCHES_IN_FLIGHT = 4  # a worker; more would only fill the cache

log = logging.getLogger("vlatune")


class Runner:
    """Each worker has a thread here, which computes its chunks while the other workers simulate.

    Leaving the `with` block ends every worker.
    """

    def __init__(self, brief: Brief, env: EnvSpec, batcher: Batcher, workers: int) -> None:
        self._brief, self._timeout_s, self._batcher = brief, env.timeout_s, batcher
        self._lanes = min(env.lanes, BATCHES_IN_FLIGHT * batcher.size)
        self._count = workers
        self._workers: list[Worker] = []
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()  # for the jobs, and for replacing a worker
        self._closed = False
        self._underway = [0.0] * workers

    @property
    def underway(self) -> float:
        """The work done on episodes that have not ended."""
        return sum(self._underway)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._lock:
            self._closed = True
        for worker in self._workers:
            worker.kill()
        for thread in self._threads:
            thread.join()
        for worker in self._workers:
            worker.close()

    def run(self, jobs: Iterable[Job]) -> Iterator[list[Record]]:
        """The records of `jobs`, round by round as they end. The first call starts the workers."""
        while len(self._workers) < self._count:
            self._workers.append(Worker(self._brief, self._timeout_s))
        jobs = iter(jobs)
        first = list(itertools.islice(jobs, self._lanes * self._count))
        reports: queue.SimpleQueue[list[Record] | BaseException | None] = queue.SimpleQueue()

        def work(slot: int) -> None:
            try:
                # Dealt like cards, but shifted each round: a worker gets some of every cell.
                hand = [job for i, job in enumerate(first) if _seat(i, self._count) == slot]
                for records in self._drive(slot, hand, jobs):
                    reports.put(records)
                reports.put(None)
            except BaseException as error:
                reports.put(error)

        self._threads = []
        for slot in range(self._count):
            thread = threading.Thread(target=work, args=(slot,), daemon=True)
            thread.start()
            self._threads.append(thread)
        for _ in self._threads:
            while (report := reports.get()) is not None:
                if isinstance(report, BaseException):
                    raise report
                yield report

    def _drive(self, slot: int, hand: list[Job], jobs: Iterator[Job]) -> Iterator[list[Record]]:
        lanes, backlog = self._lanes, deque(hand)
        running: dict[Job, None] = {}  # an ordered set
        attempts: Counter[Job] = Counter()
        answers: list[Array] = []
        while not self._closed:
            free = max(lanes - len(running), 0)
            fresh = [backlog.popleft() for _ in range(min(free, len(backlog)))]
            with self._lock:
                fresh += itertools.islice(jobs, free - len(fresh))
            running |= dict.fromkeys(fresh)
            if not running:
                return
            try:
                requests, records, self._underway[slot] = self._workers[slot].advance(
                    answers, fresh
                )
            except WorkerLostError as lost:
                # Only an episode that ran alone is to blame. Fewer lanes close in on it, and let
                # the others finish between the crashes of a flaky simulator.
                first = next(iter(running))
                attempts[first] += len(running) == 1
                self._replace(slot, lost, first, attempts[first])
                backlog.extendleft(reversed(running))
                lanes, running, answers = max(len(running) // 2, 1), {}, []
                continue
            yield records
            for record in records:
                del running[record.job]
            lanes = min(lanes + len(records), self._lanes)
            answers = self._batcher.answer(requests)

    def _replace(self, slot: int, lost: WorkerLostError, job: Job, attempts: int) -> None:
        with self._lock:
            if self._closed:
                return
            if attempts >= MAX_ATTEMPTS:
                raise RunError(
                    f"Episode {job.episode.index} of {job.episode.task} could not finish in "
                    f"{attempts} attempts: its worker {lost}. It is not counted. Fix the "
                    "simulator, then run the same command to resume."
                )
            log.warning("A worker %s. Its episodes start again on a new one.", lost)
            self._workers[slot].close()
            self._workers[slot] = Worker(self._brief, self._timeout_s)


def _seat(card: int, players: int) -> int:
    return (card + card // players) % players
