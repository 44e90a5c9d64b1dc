"""A run's episodes on a real arm: in a hidden order, each judged by the operator."""

import contextlib
import itertools
import logging
import random
from collections import deque
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from vlatune.backends.batching import sample_batch, single_robot_batching
from vlatune.backends.latency import require_delay, time_setting
from vlatune.control.setting import Setting
from vlatune.envs.base import Episode
from vlatune.envs.real_robot import check_open_loop_time
from vlatune.robot.messages import TICK_SHARE_WITH_NO_DELAY, RobotSetup, Trial, TrialOutcome
from vlatune.robot.operator import Operator
from vlatune.robot.process import ControlProcess
from vlatune.runs.episodes import EpisodeJob, EpisodeResult
from vlatune.runs.store import Store
from vlatune.spec import Array, Observation
from vlatune.sweep.probe import CalibrationSet
from vlatune.sweep.setup import EvalSetup

log = logging.getLogger("vlatune")


@contextlib.contextmanager
def open_robot_evaluator(setup: EvalSetup, store: Store) -> Iterator["RobotEvaluator"]:
    with (
        single_robot_batching(setup.policy),
        Operator() as operator,
        start_control_process(setup, operator) as bridge,
    ):
        yield RobotEvaluator(setup, store, bridge, operator)


def start_control_process(setup: EvalSetup, operator: Operator) -> ControlProcess:
    policy, robot = setup.policy, setup.env.robot
    assert robot is not None
    robot_setup = RobotSetup(
        robot, policy.spec, setup.cameras, bool(setup.env_arguments.get("sim"))
    )
    return ControlProcess(
        robot_setup, lambda request: sample_batch(policy, [request])[0].actions, operator
    )


class RobotEvaluator:
    """A `Player`."""

    partial_progress = 0.0

    def __init__(
        self, setup: EvalSetup, store: Store, bridge: ControlProcess, operator: Operator
    ) -> None:
        self._setup, self._robot, self._store = setup, bridge.robot, store
        self._bridge, self._operator, self._seed = bridge, operator, store.fact("protocol")["seed"]

    def gather(self, task: str) -> tuple[Observation, Array]:
        """What the arm sees where it stands: nothing moves unless it counts."""
        return self._bridge.look(self._prompt(task))[0], np.zeros(3)

    def prepare(self, task: str, count: int) -> None:
        pass

    def episode(self, task: str, index: int) -> Episode:
        return Episode(task, index, self._seed)

    def validate(self, probe: CalibrationSet, cell: Setting) -> None:
        check_open_loop_time(self._robot, cell)
        if not cell.is_measured:  # timed again, one on a tick's edge would fail its own delay
            timings = time_setting(self._setup.policy, probe.obs, cell)
            require_delay(cell, self._robot.rate_hz, timings, TICK_SHARE_WITH_NO_DELAY)

    def log_eta(self, probe: CalibrationSet, task: str, counts: Mapping[Setting, int]) -> None:
        log.info(
            "%s trials to run, of up to %g s each", f"{sum(counts.values()):,}", self._robot.trial_s
        )

    def run(self, jobs: Iterable[EpisodeJob]) -> Iterator[list[EpisodeResult]]:
        """A break raises KeyboardInterrupt, and the same command resumes."""
        waiting, judged = deque(_interleaved(jobs)), list[EpisodeJob]()
        while True:
            step = self._bridge.arming_question if waiting else "Enter: go on."
            undo = "u: undo the last trial. " * bool(judged)
            if self._ask(f"{step} {undo}q: take a break.", "\n" + "u" * bool(judged)) == "u":
                self._store.remove(judged[-1])
                waiting.appendleft(judged.pop())
                log.warning("It is struck out, and will run again.")
            elif not waiting:
                return
            elif self._bridge.try_home() and (record := self._try(waiting[0])):
                judged.append(waiting.popleft())
                yield [record]

    def _try(self, job: EpisodeJob) -> EpisodeResult | None:
        """None if it is void."""
        task, index, seed, _ = job.episode
        self._ask(f"Set up start {index + 1} of {task}. Enter: go. Then s, f or v stops it.", "\n")
        outcome, key = self._bridge.run(Trial(job.setting, (seed, task, index), self._prompt(task)))
        if not len(outcome.targets):
            log.warning("%s Nothing moved, so it is void.", outcome.ending)
            return None
        if key not in ("s", "f", "v") or outcome.is_fault:
            key = self._ask(
                f"{outcome.ending} s: success. f: failure. v: void, and run it again.", "sfv"
            )
        return None if key == "v" else _record(job, outcome, key == "s")

    def _ask(self, question: str, keys: str) -> str:
        if (key := self._operator.ask(question, keys)) is None:
            raise KeyboardInterrupt
        return key

    def _prompt(self, task: str) -> str:
        return self._robot.tasks.get(task) or self._setup.prompt


def _interleaved(jobs: Iterable[EpisodeJob]) -> Iterator[EpisodeJob]:
    """Start by start, so that drift touches all cells alike, in an order that nobody can know."""
    by_start: dict[Episode, list[EpisodeJob]] = {}
    for job in jobs:
        by_start.setdefault(job.episode, []).append(job)
    tasks = list(dict.fromkeys(episode.task for episode in by_start))
    starts = sorted(by_start, key=lambda episode: (tasks.index(episode.task), episode.index))
    shuffled = (random.SystemRandom().sample(by_start[one], len(by_start[one])) for one in starts)
    return itertools.chain.from_iterable(shuffled)


def _record(job: EpisodeJob, outcome: TrialOutcome, success: bool) -> EpisodeResult:
    rewards = np.zeros(len(outcome.targets))
    rewards[-1] = success
    return EpisodeResult(
        job, success, outcome.replans, outcome.targets, rewards, outcome.tallies, 0.0, None
    )
