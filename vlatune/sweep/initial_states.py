"""Starts that a benchmark must vet before use. They are found once, and every cell shares them."""

import logging
from typing import NamedTuple, Self

from vlatune.envs.base import Environment, EnvSpec, Episode, Start
from vlatune.errors import RunError
from vlatune.runs.store import Store
from vlatune.workers.pool import WorkerPool

MAX_REFUSALS_IN_A_ROW = 200

log = logging.getLogger("vlatune")


class Candidate(NamedTuple):
    task: str
    seed: int
    number: int

    def __str__(self) -> str:
        return f"The check of start {self.number} of {self.task}"


class InitialStates:
    """`kept` holds each task's accepted starts so far, in order."""

    def __init__(self, env: EnvSpec, seed: int, kept: dict[str, list[Start]]) -> None:
        self._is_vetted, self._seed, self.kept = env.vets_starts, seed, kept

    @classmethod
    def stored(cls, env: EnvSpec, store: Store) -> Self:
        rows = store.fact("starts") or {}
        kept = {task: [Start(*start) for start in starts] for task, starts in rows.items()}
        return cls(env, store.fact("protocol")["seed"], kept)

    def episode(self, task: str, index: int) -> Episode:
        return Episode(task, index, self._seed, self.kept[task][index] if self._is_vetted else None)

    def extend(self, pool: WorkerPool, task: str, count: int) -> bool:
        """Vet candidates in order until `task` has `count` starts. True if any were added."""
        kept = self.kept.setdefault(task, []) if self._is_vetted else []
        if not self._is_vetted or len(kept) >= count:
            return False
        log.info("Vetting starts for %s: %d of %d are known", task, len(kept), count)
        following = kept[-1].number + 1 if kept else 0
        while len(kept) < count:
            numbers = range(following, following + max(count - len(kept), len(pool.slots)))
            candidates = [Candidate(task, self._seed, number) for number in numbers]
            verdicts = dict(pool.map(_vet, candidates))
            kept += [start for one in candidates if isinstance(start := verdicts[one], Start)]
            following = numbers.stop
            if (
                refused := following - (kept[-1].number + 1 if kept else 0)
            ) >= MAX_REFUSALS_IN_A_ROW:
                raise RunError(
                    f"{refused} starts of {task} in a row were refused, the last because "
                    f"{verdicts[candidates[-1]]}. Check the simulator's install."
                )
        return True


def _vet(env: Environment, candidate: Candidate) -> Start | str:
    return env.vet(*candidate)
