"""A run's workers: each has a thread here, and one that is lost is replaced."""

import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, Generic, Protocol, Self, TypeVar

from vlatune.envs.base import Environment
from vlatune.errors import RunError
from vlatune.workers.process import SECONDS_TO_CLOSE, WorkerLostError

MAX_WORKERS = 256
MAX_ATTEMPTS = 5
SECONDS_TO_CLOSE_WHEN_DONE = 60.0  # an environment may have a video to finish

Item = TypeVar("Item")
Result = TypeVar("Result")
Errand = TypeVar("Errand", bound=Hashable)
log = logging.getLogger("vlatune")


class WorkerHandle(Protocol):
    """A `Worker`, here or on another machine."""

    def call(self, method: str, *arguments: Any) -> Any: ...
    def advance(self, answers: Any, jobs: Any) -> Any: ...
    def stop(self) -> None: ...
    def end(self, seconds: float) -> None: ...
    def close(self) -> None: ...


class NodeLostError(WorkerLostError):
    """The worker's machine is gone, so nobody can take its place."""


class JobQueue(Generic[Item]):
    """What is left to do. Any thread may take from it, or hand back what it could not finish."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._lock = iter(items), threading.Lock()
        self._returned: deque[Item] = deque()

    def take(self, most: int) -> list[Item]:
        with self._lock:
            taken = [self._returned.popleft() for _ in range(min(most, len(self._returned)))]
            return taken + [item for _, item in zip(range(most - len(taken)), self._items)]  # noqa: B905

    def requeue(self, items: Iterable[Item]) -> None:
        with self._lock:
            self._returned.extendleft(reversed(list(items)))

    def __bool__(self) -> bool:
        self.requeue(first := self.take(1))
        return bool(first)


class WorkerPool:
    """Workers start when first needed. Leaving the `with` block closes their environments."""

    def __init__(self, spawn_worker: Callable[[int], WorkerHandle], count: int) -> None:
        self._hire = spawn_worker
        self.slots = list(range(count))
        self._workers: dict[int, WorkerHandle] = {}
        self.closed = False
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._attempts: Counter[str] = Counter()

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
        finally:  # a second Ctrl-C does not wait
            for worker in workers:
                worker.end(0)
            for thread in self._threads:
                thread.join()
            for worker in self._workers.values():
                worker.close()

    def map(
        self, function: Callable[[Environment, Errand], Result], items: Sequence[Errand]
    ) -> Iterator[tuple[Errand, Result]]:
        """`errand(env, item)` on the workers' environments, in the order in which they finish."""
        job_queue = JobQueue(items)

        def work(slot: int) -> Iterator[tuple[Errand, Result]]:
            while self.has_slot(slot) and (taken := job_queue.take(1)):
                try:
                    yield taken[0], self.worker(slot).call("call_with_env", function, taken[0])
                except WorkerLostError as lost:
                    job_queue.requeue(taken)
                    self.replace(slot, lost, str(taken[0]))

        while job_queue:
            yield from self.in_parallel(work, self.slots[: len(items)])

    def in_parallel(
        self, work: Callable[[int], Iterator[Result]], slots: Sequence[int]
    ) -> Iterator[Result]:
        """All that `work(seat)` yields, with a thread for each of `slots`."""
        reports: queue.SimpleQueue[tuple[Result] | BaseException | None] = queue.SimpleQueue()

        def relay(slot: int) -> None:
            try:
                for result in work(slot):
                    reports.put((result,))
                reports.put(None)
            except BaseException as error:
                reports.put(error)

        self._threads = []
        for slot in slots:
            self.worker(slot)
        for slot in slots:
            (thread := threading.Thread(target=relay, args=(slot,), daemon=True)).start()
            self._threads.append(thread)
        for _ in slots:
            while (report := reports.get()) is not None:
                if isinstance(report, BaseException):
                    raise report
                yield report[0]

    def worker(self, slot: int) -> WorkerHandle:
        if slot not in self._workers:
            self._workers[slot] = self._hire(slot)
        return self._workers[slot]

    def has_slot(self, slot: int) -> bool:
        return not self.closed and slot in self.slots

    def replace(self, slot: int, lost: WorkerLostError, suspect: str | None) -> None:
        """`suspect` names what the worker was doing, if it was doing one thing alone."""
        with self._lock:
            if self.closed:
                return
            self._workers[slot].close()
            if isinstance(lost, NodeLostError):
                self.slots.remove(slot)
                if not self.slots:
                    raise RunError(f"The last worker {lost}. The same command resumes.")
                log.warning("A worker %s. The others take its episodes.", lost)
                return
            if suspect:
                self._attempts[suspect] += 1
                if self._attempts[suspect] >= MAX_ATTEMPTS:
                    raise RunError(
                        f"{suspect} could not finish in {MAX_ATTEMPTS} attempts: its worker "
                        f"{lost}. It is not counted. Fix the simulator, then run the same command "
                        "to resume."
                    )
            log.warning("A worker %s. Its episodes start again on a new one.", lost)
            self._workers[slot] = self._hire(slot)
