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


class Hand(Protocol):
    """A `Worker`, here or on another machine."""

    def call(self, method: str, *arguments: Any) -> Any: ...
    def advance(self, answers: Any, jobs: Any) -> Any: ...
    def stop(self) -> None: ...
    def end(self, seconds: float) -> None: ...
    def close(self) -> None: ...


class SeatLostError(WorkerLostError):
    """The worker's machine is gone, so nobody can take its place."""


class Backlog(Generic[Item]):
    """What is left to do. Any thread may take from it, or hand back what it could not finish."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._items, self._lock = iter(items), threading.Lock()
        self._returned: deque[Item] = deque()

    def take(self, most: int) -> list[Item]:
        with self._lock:
            taken = [self._returned.popleft() for _ in range(min(most, len(self._returned)))]
            return taken + [item for _, item in zip(range(most - len(taken)), self._items)]  # noqa: B905

    def hand_back(self, items: Iterable[Item]) -> None:
        with self._lock:
            self._returned.extendleft(reversed(list(items)))

    def __bool__(self) -> bool:
        self.hand_back(first := self.take(1))
        return bool(first)


class Crew:
    """Workers start when first needed. Leaving the `with` block closes their environments."""

    def __init__(self, hire: Callable[[int], Hand], count: int) -> None:
        self._hire = hire
        self.seats = list(range(count))
        self._workers: dict[int, Hand] = {}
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

    def each(
        self, errand: Callable[[Environment, Errand], Result], items: Sequence[Errand]
    ) -> Iterator[tuple[Errand, Result]]:
        """`errand(env, item)` on the workers' environments, in the order in which they finish."""
        backlog = Backlog(items)

        def work(seat: int) -> Iterator[tuple[Errand, Result]]:
            while self.is_seated(seat) and (taken := backlog.take(1)):
                try:
                    yield taken[0], self.worker(seat).call("run_errand", errand, taken[0])
                except WorkerLostError as lost:
                    backlog.hand_back(taken)
                    self.replace(seat, lost, str(taken[0]))

        while backlog:
            yield from self.in_parallel(work, self.seats[: len(items)])

    def in_parallel(
        self, work: Callable[[int], Iterator[Result]], seats: Sequence[int]
    ) -> Iterator[Result]:
        """All that `work(seat)` yields, with a thread for each of `seats`."""
        reports: queue.SimpleQueue[tuple[Result] | BaseException | None] = queue.SimpleQueue()

        def relay(seat: int) -> None:
            try:
                for result in work(seat):
                    reports.put((result,))
                reports.put(None)
            except BaseException as error:
                reports.put(error)

        self._threads = []
        for seat in seats:
            self.worker(seat)
        for seat in seats:
            (thread := threading.Thread(target=relay, args=(seat,), daemon=True)).start()
            self._threads.append(thread)
        for _ in seats:
            while (report := reports.get()) is not None:
                if isinstance(report, BaseException):
                    raise report
                yield report[0]

    def worker(self, seat: int) -> Hand:
        if seat not in self._workers:
            self._workers[seat] = self._hire(seat)
        return self._workers[seat]

    def is_seated(self, seat: int) -> bool:
        return not self.closed and seat in self.seats

    def replace(self, seat: int, lost: WorkerLostError, suspect: str | None) -> None:
        """`suspect` names what the worker was doing, if it was doing one thing alone."""
        with self._lock:
            if self.closed:
                return
            self._workers[seat].close()
            if isinstance(lost, SeatLostError):
                self.seats.remove(seat)
                if not self.seats:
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
            self._workers[seat] = self._hire(seat)
