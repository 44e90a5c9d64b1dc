"""Episodes in progress on one worker: simulators and schedulers, with no policy and no I/O."""

import functools
import gc
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatune.control.requests import Request, batch_rows, request_for
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import Call, Setting
from vlatune.control.tallies import episode_tallies
from vlatune.envs.base import Environment, Step, outline, snapshot
from vlatune.envs.data_files import DataFiles
from vlatune.errors import InputError, describe
from vlatune.runs.episodes import Job, Record
from vlatune.spec import Array, Observation, PolicySpec

STEP_COST = 3  # of a simulator step, in network evaluations
# An old scene is a reference cycle around native memory, whose size the collector cannot see.
EPISODES_BETWEEN_COLLECTIONS = 64
CHECKED_EPISODES = 4  # of each task; a resumed run checks that they still start and go the same


class Round(NamedTuple):
    """A worker's reply."""

    requests: list[Request]
    records: list[Record]
    underway: float  # the work already done on unfinished episodes; see `work`


def work(setting: Setting) -> float:
    """The rough cost of an episode, for estimating the time left."""
    return STEP_COST + setting.nfe_per_step * setting.K


class Brief(NamedTuple):
    """What a worker needs to know of the run. One that only runs errands needs no policy."""

    make_env: Callable[[], Environment]
    policy: PolicySpec = PolicySpec(1, 1, 1, 1)
    cameras: Mapping[str, str] = {}  # the policy's name for each, and the environment's
    prompt: str = ""  # for an environment that gives none
    batch: int = 1  # the most chunks in a request
    state_size: int | None = None  # where the policy takes only the state's first numbers
    is_own_env: bool = False


_hooks = functools.cache(Hooks.of)


class Rollout:
    """One episode, paused wherever its scheduler needs a chunk."""

    def __init__(self, job: Job, env: Environment, brief: Brief) -> None:
        self.job, self.env, self._brief = job, env, brief
        self._cameras = tuple(dict.fromkeys(brief.cameras.values()))
        task, index, seed, _ = job.episode
        self.now = snapshot(env.reset(job.episode, self._cameras), env.spec, self._cameras)
        hooks = _hooks(job.setting)
        self._scheduler = Scheduler(
            job.setting, brief.policy, (seed, task, index), hooks, env.guard
        )
        self.seen = deque([self.now] * (1 + brief.policy.history), 1 + brief.policy.history)
        self.prompt = _instruction(job, self.now, brief)
        self._start = outline(self.now) if brief.is_own_env and index < CHECKED_EPISODES else None
        self.replan = self._scheduler.replan(self.now.state)
        self.work_done = self._seconds = 0.0
        self._work_a_step = work(job.setting) / env.spec.max_steps
        self._actions: list[Array] = []
        self._rewards: list[float] = []
        self._kept: list[Observation] = []

    def execute(self, candidates: Array) -> bool:
        """Run until the next replan is due; True if the episode has ended instead."""
        if self.job.keep_observations:
            self._kept.append(request_for(observe([self], self._brief), [self.replan]).obs)
        scheduler, started = self._scheduler, time.perf_counter()
        steps_left = self.env.spec.max_steps - len(self._rewards)
        meanwhile = scheduler.take(min(scheduler.delay, steps_left))
        scheduler.receive(candidates.copy())  # a view would hold the whole batch
        actions = np.concatenate([meanwhile, scheduler.take(steps_left - len(meanwhile))])
        is_last = len(actions) == steps_left
        steps = self._run(actions.copy(), () if is_last else self._cameras)
        self._actions.append(actions[: len(steps)])
        self._rewards += [step.reward for step in steps]
        self.now = steps[-1]
        self._seconds += time.perf_counter() - started
        self.work_done += self._work_a_step * len(steps)
        if is_last or self.now.success or self.now.failure:
            return True
        self.replan = scheduler.replan(self.seen[-1].state)
        return False

    def _run(self, actions: Array, cameras: Sequence[str]) -> list[Step]:
        """Rendering only the last steps, as many as the policy looks at."""
        steps: list[Step] = []
        for end in range(max(len(actions) - len(self.seen), 0) + 1, len(actions) + 1):
            steps += self.env.run(actions[len(steps) : end], cameras)
            if steps[-1].success or steps[-1].failure:
                break
            self.seen.append(snapshot(steps[-1], self.env.spec, cameras))
        return steps

    def record(self) -> Record:
        rewards, actions = np.array(self._rewards, np.float64), np.concatenate(self._actions)
        if not np.isfinite(rewards).all():
            raise ValueError("the environment gave a NaN or infinite reward")
        own = {name: np.asarray(value).item() for name, value in self.env.tallies().items()}
        tallies = episode_tallies(self._scheduler, actions) | own
        seen = Observation.join(self._kept) if self._kept else None
        success = bool(self.now.success)
        return Record(
            self.job,
            success,
            self._scheduler.replans.total(),
            actions,
            rewards,
            tallies,
            self._seconds,
            seen,
            self._start,
        )


def _instruction(job: Job, first: Step, brief: Brief) -> str:
    for text in (job.prompt, first.prompt, brief.prompt):
        if text and text.strip():
            return text
    if brief.policy.reads_language:
        raise InputError(
            f"The policy needs an instruction, and the environment gives none for the task "
            f"{job.episode.task!r}. Give it with --prompt, or as Step(..., prompt=...) at reset."
        )
    return ""


def observe(rollouts: Sequence[Rollout], brief: Brief) -> Observation:
    def moment(index: int, *rest: Any) -> Observation:
        steps = [rollout.seen[index] for rollout in rollouts]
        names = brief.cameras.items()
        images = {ours: np.array([step.images[theirs] for step in steps]) for ours, theirs in names}
        state = np.array([step.state for step in steps])
        return Observation(state[:, : brief.state_size], images, *rest)

    past = [moment(index) for index in range(brief.policy.history)]
    return moment(-1, [rollout.prompt for rollout in rollouts], past)


class Lanes:
    """Episodes that run side by side, so that their requests fill batches."""

    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._files = DataFiles() if brief.is_own_env else None
        self._envs: list[Environment] = []
        self._idle = [self._new_env()]
        self._waiting: defaultdict[Call, list[Rollout]] = defaultdict(list)
        self._asked: list[list[Rollout]] = []
        self._uncollected = 0

    def advance(self, answers: Sequence[Array], jobs: Sequence[Job]) -> Round:
        """Execute the chunks that answer the last requests, start `jobs`, and ask again."""
        records = []
        for rollouts, chunks in zip(self._asked, answers, strict=True):
            for rollout, candidates in zip(rollouts, chunks, strict=True):
                if rollout.execute(candidates):
                    records.append(rollout.record())
                    self._idle.append(rollout.env)
                else:
                    self._waiting[rollout.replan.call].append(rollout)
        if records and self._files:
            records[0] = records[0]._replace(files=self._files.so_far())
        self._uncollected += len(records)
        if self._uncollected >= EPISODES_BETWEEN_COLLECTIONS:
            self._uncollected = 0
            gc.collect()
        for job in jobs:
            env = self._idle.pop() if self._idle else self._new_env()
            rollout = Rollout(job, env, self._brief)
            self._waiting[rollout.replan.call].append(rollout)
        underway = sum(rollout.work_done for group in self._waiting.values() for rollout in group)
        self._asked = self._next_batches()
        requests = [
            request_for(observe(rollouts, self._brief), [one.replan for one in rollouts])
            for rollouts in self._asked
        ]
        return Round(requests, records, underway)

    def run_errand(self, errand: Callable[[Environment, Any], Any], item: Any) -> Any:
        """Work other than an episode. It comes only while no episode is running."""
        return errand(self._idle[-1], item)

    def close(self) -> None:
        """Every environment, even if one of them fails to close."""
        for env in self._envs:
            try:
                env.close()
            except Exception as error:
                print(f"Closing the environment failed with {describe(error)}", file=sys.stderr)

    def _new_env(self) -> Environment:
        self._envs.append(self._brief.make_env())
        return self._envs[-1]

    def _next_batches(self) -> list[list[Rollout]]:
        """Every full batch or, failing that, the fullest. A part batch costs as much as a full."""
        batches = []
        for call, waiting in self._waiting.items():
            size = batch_rows(self._brief.batch, call.K)
            while len(waiting) >= size:
                batches.append(waiting[:size])
                del waiting[:size]
        if not batches and (fullest := max(self._waiting.values(), key=len, default=None)):
            batches.append(fullest.copy())
            fullest.clear()
        return batches
