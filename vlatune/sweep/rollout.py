"""Episodes in progress on one worker: simulators and schedulers, with no policy and no I/O."""

import gc
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatune.control.scheduler import Scheduler, Setting
from vlatune.envs.base import Environment, Episode, Step
from vlatune.flow.solvers import Depth
from vlatune.spec import Array, Observation

STEP_COST = 3  # of a simulator step, in network evaluations
# An old scene is a reference cycle around native memory, whose size the collector cannot see.
EPISODES_BETWEEN_COLLECTIONS = 64


class Job(NamedTuple):
    setting: Setting
    episode: Episode
    keep_observations: bool = False

    def __str__(self) -> str:
        return f"Episode {self.episode.index} of {self.episode.task} at {self.setting}"


class Record(NamedTuple):
    """A finished episode."""

    job: Job
    success: bool
    replans: int
    actions: Array  # [steps, A], as executed
    rewards: Array  # [steps]
    observations: Observation | None  # one a replan, if the job keeps them


class Request(NamedTuple):
    """Observations that wait for a chunk, all at one depth."""

    depth: Depth
    obs: Observation
    noise: Array  # [B, *noise_shape]


class Round(NamedTuple):
    """A worker's reply."""

    requests: list[Request]
    records: list[Record]
    underway: float  # the work already done on unfinished episodes; see `work`


def work(setting: Setting) -> float:
    """The rough cost of an episode, for estimating the time left."""
    return STEP_COST + setting.nfe_per_step


class Brief(NamedTuple):
    """What a worker needs to know of the run."""

    make_env: Callable[[], Environment]
    cameras: Mapping[str, str] = {}  # the policy's name for each, and the environment's
    noise_shape: tuple[int, ...] = ()
    prompt: str = ""  # for an environment that gives none
    batch: int = 1  # the most rows in a request


class Rollout:
    """One episode, paused wherever its scheduler needs a chunk."""

    def __init__(self, job: Job, env: Environment, brief: Brief) -> None:
        self.job, self.env, self._names = job, env, brief.cameras
        self._cameras = tuple(dict.fromkeys(brief.cameras.values()))
        task, index, seed, _ = job.episode
        noise = job.setting.noise_mode.draws(brief.noise_shape, seed, task, index)
        self.scheduler = Scheduler(job.setting, noise)
        self.now = env.reset(job.episode, self._cameras)
        self.prompt = self.now.prompt or brief.prompt
        self.work_done = 0.0
        self._work_a_step = work(job.setting) / env.spec.max_steps
        self._actions: list[Array] = []
        self._rewards: list[float] = []
        self._seen: list[Observation] = []

    def execute(self, chunk: Array) -> bool:
        """Run until the next replan is due; True if the episode has ended instead."""
        if self.job.keep_observations:
            self._seen.append(observe([self], self._names))
        self.scheduler.receive(chunk)
        steps_left = self.env.spec.max_steps - len(self._rewards)
        actions = self.scheduler.take(steps_left)
        is_last = len(actions) == steps_left
        steps: list[Step] = self.env.run(actions, () if is_last else self._cameras)
        self._actions.append(actions[: len(steps)].copy())  # a view would hold the whole batch
        self._rewards += [step.reward for step in steps]
        self.now = steps[-1]
        self.work_done += self._work_a_step * len(steps)
        return is_last or self.now.success or self.now.failure

    def record(self) -> Record:
        rewards = np.array(self._rewards, np.float64)
        if not np.isfinite(rewards).all():
            raise ValueError("the environment gave a NaN or infinite reward")
        return Record(
            self.job,
            bool(self.now.success),
            self.scheduler.replans,
            np.concatenate(self._actions),
            rewards,
            Observation.join(self._seen) if self._seen else None,
        )


def observe(rollouts: Sequence[Rollout], cameras: Mapping[str, str]) -> Observation:
    return Observation(
        np.array([rollout.now.state for rollout in rollouts]),
        {
            ours: np.array([r.now.images[theirs] for r in rollouts])
            for ours, theirs in cameras.items()
        },
        [rollout.prompt for rollout in rollouts],
    )


class Lanes:
    """Episodes that run side by side, so that their requests fill batches."""

    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._idle = [brief.make_env()]
        self._waiting: defaultdict[Depth, list[Rollout]] = defaultdict(list)
        self._asked: list[list[Rollout]] = []
        self._uncollected = 0

    def advance(self, answers: Sequence[Array], jobs: Sequence[Job]) -> Round:
        """Execute the chunks that answer the last requests, start `jobs`, and ask again."""
        records = []
        for rollouts, chunks in zip(self._asked, answers, strict=True):
            for rollout, chunk in zip(rollouts, chunks, strict=True):
                if rollout.execute(chunk):
                    records.append(rollout.record())
                    self._idle.append(rollout.env)
                else:
                    self._waiting[rollout.job.setting.depth].append(rollout)
        self._uncollected += len(records)
        if self._uncollected >= EPISODES_BETWEEN_COLLECTIONS:
            self._uncollected = 0
            gc.collect()
        for job in jobs:
            env = self._idle.pop() if self._idle else self._brief.make_env()
            self._waiting[job.setting.depth].append(Rollout(job, env, self._brief))
        underway = sum(rollout.work_done for group in self._waiting.values() for rollout in group)
        self._asked = self._next_batches()
        return Round([self._request(rollouts) for rollouts in self._asked], records, underway)

    def run_errand(self, errand: Callable[[Environment, Any], Any], item: Any) -> Any:
        """Work other than an episode. It comes only while no episode is running."""
        return errand(self._idle[-1], item)

    def _next_batches(self) -> list[list[Rollout]]:
        """Every full batch or, failing that, the fullest. A part batch costs as much as a full."""
        size, batches = self._brief.batch, []
        for waiting in self._waiting.values():
            while len(waiting) >= size:
                batches.append(waiting[:size])
                del waiting[:size]
        if not batches and (fullest := max(self._waiting.values(), key=len, default=None)):
            batches.append(fullest.copy())
            fullest.clear()
        return batches

    def _request(self, rollouts: list[Rollout]) -> Request:
        replans = [rollout.scheduler.replan() for rollout in rollouts]
        noise = np.array([replan.noise for replan in replans])
        return Request(replans[0].depth, observe(rollouts, self._brief.cameras), noise)
