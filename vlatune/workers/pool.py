"""The worker pool, which starts a run's workers and replaces any that dies or hangs.

A *slot* is a numbered place in the pool. It holds one worker at a time, and has its own thread in
the main process that talks to that worker.
"""

import itertools
import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

from vlatune.arrays import Array
from vlatune.envs.base import Environment
from vlatune.errors import RunError
from vlatune.runs.episodes import EpisodeJob
from vlatune.workers.process import SECONDS_TO_CLOSE, WorkerLostError
from vlatune.workers.rollout import WorkerReply

MAX_WORKERS = 256
MAX_ATTEMPTS = 5  # The run stops once one job has cost this many workers.
SECONDS_TO_CLOSE_WHEN_DONE = 60.0  # This is generous, as an environment may have a video to finish.

Job = TypeVar("Job", bound=Hashable)
Result = TypeVar("Result")

log = logging.getLogger("vlatune")


class WorkerHandle(Protocol):
    """The main process's connection to one worker, which may be on another machine."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's episode loop, `VectorRollout`, and return its result."""

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> WorkerReply:
        """Step the worker's episodes until each has finished or needs a new chunk.

        `answers` holds the chunks for its previous requests, and `jobs` the episodes to begin.
        """

    def stop(self) -> None:
        """Ask the worker to close its environments and exit, without waiting for it."""

    def end(self, seconds: float) -> None:
        """Stop the worker, and kill it if it has not exited within `seconds`."""

    def close(self) -> None:
        """End the worker, and release the connection."""


class NodeLostError(WorkerLostError):
    """The worker's machine has left the cluster, so the worker cannot be replaced."""


class JobQueue(Generic[Job]):
    """A thread-safe queue that reads its jobs lazily. It is true while any job remains."""

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._new_jobs = iter(jobs)
        self._requeued: deque[Job] = deque()
        self._lock = threading.Lock()

    def take(self, max_count: int) -> list[Job]:
        """Remove and return up to `max_count` jobs, starting with those that were requeued."""
        with self._lock:
            requeued_count = min(max_count, len(self._requeued))
            jobs = [self._requeued.popleft() for _ in range(requeued_count)]
            jobs.extend(itertools.islice(self._new_jobs, max_count - requeued_count))
            return jobs

    def requeue(self, jobs: Iterable[Job]) -> None:
        """Put unfinished jobs back at the front of the queue, in their order."""
        with self._lock:
            self._requeued.extendleft(reversed(list(jobs)))

    def __bool__(self) -> bool:
        next_jobs = self.take(1)
        self.requeue(next_jobs)
        return bool(next_jobs)


class _ThreadEnded(NamedTuple):
    """The last message from a slot's thread, with the exception that ended it, if any."""

    error: BaseException | None


class WorkerPool:
    """A pool of `count` workers, each started by `spawn_worker(slot)` when it is first needed.

    Use the pool in a `with` block. Leaving the block closes the workers' environments.
    """

    def __init__(self, spawn_worker: Callable[[int], WorkerHandle], count: int) -> None:
        self.slots = list(range(count))
        self.closed = False
        self._spawn_worker = spawn_worker
        self._workers: dict[int, WorkerHandle] = {}
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._failed_attempts: Counter[str] = Counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        with self._lock:
            self.closed = True
        workers = list(self._workers.values())
        deadline = time.monotonic() + (SECONDS_TO_CLOSE if error else SECONDS_TO_CLOSE_WHEN_DONE)
        try:
            for worker in workers:
                worker.stop()
            for worker in workers:
                worker.end(max(deadline - time.monotonic(), 0))
        finally:  # A second Ctrl-C lands here, and kills the workers without waiting.
            for worker in workers:
                worker.end(0)
            for thread in self._threads:
                thread.join()
            for worker in self._workers.values():
                worker.close()

    def map(
        self, function: Callable[[Environment, Job], Result], jobs: Sequence[Job]
    ) -> Iterator[tuple[Job, Result]]:
        """Run `function(env, job)` in the workers, and yield each (job, result) as it finishes.

        A job whose worker is lost runs again. The function, jobs and results must be picklable.
        """
        job_queue = JobQueue(jobs)

        def run_slot(slot: int) -> Iterator[tuple[Job, Result]]:
            while self.has_slot(slot) and (taken := job_queue.take(1)):
                (job,) = taken
                try:
                    yield job, self.worker(slot).call("call_with_env", function, job)
                except WorkerLostError as error:
                    job_queue.requeue(taken)
                    self.replace(slot, error, str(job))

        while job_queue:  # This repeats if a machine was lost after the other slots had finished.
            yield from self.in_parallel(run_slot, self.slots[: len(jobs)])

    def in_parallel(
        self, run_slot: Callable[[int], Iterator[Result]], slots: Sequence[int]
    ) -> Iterator[Result]:
        """Run the generator `run_slot(slot)` in a thread per slot, and yield all that they yield.

        An exception in any of the threads is raised here.
        """
        messages: queue.SimpleQueue[Result | _ThreadEnded] = queue.SimpleQueue()

        def relay(slot: int) -> None:
            try:
                for result in run_slot(slot):
                    messages.put(result)
                messages.put(_ThreadEnded(None))
            except BaseException as error:
                messages.put(_ThreadEnded(error))

        self._threads = []
        for slot in slots:
            self.worker(slot)  # Start the workers here, so that `__exit__` knows of them all.
        for slot in slots:
            thread = threading.Thread(target=relay, args=(slot,), daemon=True)
            thread.start()
            self._threads.append(thread)
        running_threads = len(slots)
        while running_threads:
            message = messages.get()
            if not isinstance(message, _ThreadEnded):
                yield message
            elif message.error is not None:
                raise message.error
            else:
                running_threads -= 1

    def worker(self, slot: int) -> WorkerHandle:
        """Return the worker in `slot`, starting it if necessary."""
        if slot not in self._workers:
            self._workers[slot] = self._spawn_worker(slot)
        return self._workers[slot]

    def has_slot(self, slot: int) -> bool:
        """Return whether `slot` may take more work: the pool is open, and its machine is alive."""
        return not self.closed and slot in self.slots

    def replace(self, slot: int, error: WorkerLostError, suspect_job: str | None) -> None:
        """Start a new worker in place of a lost one, or drop its slot if its machine is gone.

        `suspect_job` names the job that the worker was running, if it was running only one.

        Raises:
            RunError: No slot is left, or that job has now failed MAX_ATTEMPTS times.
        """
        with self._lock:
            if self.closed:
                return
            self._workers[slot].close()
            if isinstance(error, NodeLostError):
                self.slots.remove(slot)
                if not self.slots:
                    raise RunError(f"The last worker {error}. Run the same command to resume.")
                log.warning("A worker %s. The others take its episodes.", error)
                return
            if suspect_job:
                self._failed_attempts[suspect_job] += 1
                if self._failed_attempts[suspect_job] >= MAX_ATTEMPTS:
                    raise RunError(
                        f"{suspect_job} could not finish in {MAX_ATTEMPTS} attempts: its worker "
                        f"{error}. The episode is not counted. Fix the simulator, then run the "
                        "same command to resume."
                    )
            log.warning("A worker %s. Its episodes start again on a new one.", error)
            self._workers[slot] = self._spawn_worker(slot)
