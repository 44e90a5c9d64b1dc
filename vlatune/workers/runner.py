"""Runs episodes on a crew, and runs again those of a worker that is lost."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from vlatune.backends.batching import Batcher
from vlatune.envs.base import EnvSpec
from vlatune.runs.episodes import Job, Record
from vlatune.spec import Array
from vlatune.workers.pool import Backlog, Crew
from vlatune.workers.process import WorkerLostError

BATCHES_IN_FLIGHT = 4  # a worker; more would only fill the cache


class Runner:
    """Each worker's thread waits for that worker's chunks while the other workers simulate."""

    def __init__(self, crew: Crew, env: EnvSpec, batcher: Batcher) -> None:
        self.crew, self.batcher = crew, batcher
        self.lanes = min(env.lanes, BATCHES_IN_FLIGHT * batcher.size)
        self._underway = dict.fromkeys(crew.seats, 0.0)

    @property
    def underway(self) -> float:
        """The work done on episodes that have not ended."""
        return sum(self._underway.values())

    def run(self, jobs: Iterable[Job]) -> Iterator[list[Record]]:
        """The records of `jobs`, round by round as they end."""
        backlog = Backlog(jobs)
        while backlog:  # again if a machine was lost after the others had finished
            yield from self._deal(backlog)

    def _deal(self, backlog: Backlog[Job]) -> Iterator[list[Record]]:
        """Like cards, but shifted each round: a worker gets some of every cell."""
        seats = self.crew.seats
        hands: dict[int, list[Job]] = defaultdict(list)
        for card, job in enumerate(backlog.take(self.lanes * len(seats))):
            hands[seats[(card + card // len(seats)) % len(seats)]].append(job)
        return self.crew.in_parallel(
            lambda seat: self._drive(seat, hands[seat], backlog), list(hands)
        )

    def _drive(self, seat: int, fresh: list[Job], backlog: Backlog[Job]) -> Iterator[list[Record]]:
        lanes = self.lanes
        running = dict.fromkeys(fresh)  # an ordered set
        answers: list[Array] = []
        while running and not self.crew.closed:
            try:
                worker = self.crew.worker(seat)
                requests, records, self._underway[seat] = worker.advance(answers, fresh)
                yield records
                for record in records:
                    del running[record.job]
                lanes = min(lanes + len(records), self.lanes)
                answers = self.batcher.answer(requests)
            except WorkerLostError as lost:
                # Only an episode that ran alone is to blame. Fewer lanes close in on it, and let
                # the others finish between the crashes of a flaky simulator.
                backlog.hand_back(running)
                alone = str(next(iter(running))) if len(running) == 1 else None
                lanes, running, answers = max(len(running) // 2, 1), {}, []
                self._underway[seat] = 0.0
                self.crew.replace(seat, lost, alone)
            fresh = backlog.take(max(lanes - len(running), 0) * self.crew.is_seated(seat))
            running |= dict.fromkeys(fresh)
