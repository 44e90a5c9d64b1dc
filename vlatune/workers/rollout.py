"""Episodes in progress on one worker: simulators and schedulers, with no policy and no I/O."""

import functools
import gc
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatune.control.requests import InferenceRequest, build_request, observations_per_batch
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import BatchKey, Setting
from vlatune.control.tallies import episode_tallies
from vlatune.envs.base import Environment, Step, checked_copy, summarize_reset
from vlatune.envs.data_files import DataFiles
from vlatune.errors import InputError, describe_error
from vlatune.runs.episodes import EpisodeJob, EpisodeResult
from vlatune.spec import Array, Observation, PolicySpec

STEP_COST = 3  # of a simulator step, in network evaluations
# An old scene is a reference cycle around native memory, whose size the collector cannot see.
EPISODES_BETWEEN_COLLECTIONS = 64
CHECKED_EPISODES = 4  # of each task; a resumed run checks that they still start and go the same


class WorkerReply(NamedTuple):
    """A worker's reply."""

    requests: list[InferenceRequest]
    records: list[EpisodeResult]
    partial_progress: float  # the work already done on unfinished episodes; see `work`


def estimated_episode_cost(setting: Setting) -> float:
    """The rough cost of an episode, for estimating the time left."""
    return STEP_COST + setting.nfe_per_step * setting.K


class WorkerConfig(NamedTuple):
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

    def __init__(self, job: EpisodeJob, env: Environment, worker_config: WorkerConfig) -> None:
        self.job, self.env, self._worker_config = job, env, worker_config
        self._cameras = tuple(dict.fromkeys(worker_config.cameras.values()))
        task, index, seed, _ = job.episode
        self.now = checked_copy(env.reset(job.episode, self._cameras), env.spec, self._cameras)
        hooks = _hooks(job.setting)
        self._scheduler = Scheduler(
            job.setting, worker_config.policy, (seed, task, index), hooks, env.safety_filter
        )
        self.seen = deque(
            [self.now] * (1 + worker_config.policy.history), 1 + worker_config.policy.history
        )
        self.prompt = _instruction(job, self.now, worker_config)
        self._start = (
            summarize_reset(self.now)
            if worker_config.is_own_env and index < CHECKED_EPISODES
            else None
        )
        self.replan = self._scheduler.replan(self.now.state)
        self.work_done = self._seconds = 0.0
        self._work_a_step = estimated_episode_cost(job.setting) / env.spec.max_steps
        self._actions: list[Array] = []
        self._rewards: list[float] = []
        self._kept: list[Observation] = []

    def execute(self, candidates: Array) -> bool:
        """Run until the next replan is due; True if the episode has ended instead."""
        if self.job.keep_observations:
            self._kept.append(
                build_request(observe([self], self._worker_config), [self.replan]).obs
            )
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
            self.seen.append(checked_copy(steps[-1], self.env.spec, cameras))
        return steps

    def record(self) -> EpisodeResult:
        rewards, actions = np.array(self._rewards, np.float64), np.concatenate(self._actions)
        if not np.isfinite(rewards).all():
            raise ValueError("the environment gave a NaN or infinite reward")
        own = {name: np.asarray(value).item() for name, value in self.env.tallies().items()}
        tallies = episode_tallies(self._scheduler, actions) | own
        seen = Observation.join(self._kept) if self._kept else None
        success = bool(self.now.success)
        return EpisodeResult(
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


def _instruction(job: EpisodeJob, first: Step, worker_config: WorkerConfig) -> str:
    for text in (job.prompt, first.prompt, worker_config.prompt):
        if text and text.strip():
            return text
    if worker_config.policy.reads_language:
        raise InputError(
            f"The policy needs an instruction, and the environment gives none for the task "
            f"{job.episode.task!r}. Give it with --prompt, or as Step(..., prompt=...) at reset."
        )
    return ""


def observe(rollouts: Sequence[Rollout], worker_config: WorkerConfig) -> Observation:
    def moment(index: int, *rest: Any) -> Observation:
        steps = [rollout.seen[index] for rollout in rollouts]
        names = worker_config.cameras.items()
        images = {ours: np.array([step.images[theirs] for step in steps]) for ours, theirs in names}
        state = np.array([step.state for step in steps])
        return Observation(state[:, : worker_config.state_size], images, *rest)

    past = [moment(index) for index in range(worker_config.policy.history)]
    return moment(-1, [rollout.prompt for rollout in rollouts], past)


class VectorRollout:
    """Episodes that run side by side, so that their requests fill batches."""

    def __init__(self, worker_config: WorkerConfig) -> None:
        self._worker_config = worker_config
        self._files = DataFiles() if worker_config.is_own_env else None
        self._envs: list[Environment] = []
        self._idle = [self._new_env()]
        self._waiting: defaultdict[BatchKey, list[Rollout]] = defaultdict(list)
        self._asked: list[list[Rollout]] = []
        self._uncollected = 0

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> WorkerReply:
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
            rollout = Rollout(job, env, self._worker_config)
            self._waiting[rollout.replan.call].append(rollout)
        partial_progress = sum(
            rollout.work_done for group in self._waiting.values() for rollout in group
        )
        self._asked = self._next_batches()
        requests = [
            build_request(observe(rollouts, self._worker_config), [one.replan for one in rollouts])
            for rollouts in self._asked
        ]
        return WorkerReply(requests, records, partial_progress)

    def call_with_env(self, function: Callable[[Environment, Any], Any], item: Any) -> Any:
        """Work other than an episode. It comes only while no episode is running."""
        return function(self._idle[-1], item)

    def close(self) -> None:
        """Every environment, even if one of them fails to close."""
        for env in self._envs:
            try:
                env.close()
            except Exception as error:
                print(
                    f"Closing the environment failed with {describe_error(error)}", file=sys.stderr
                )

    def _new_env(self) -> Environment:
        self._envs.append(self._worker_config.make_env())
        return self._envs[-1]

    def _next_batches(self) -> list[list[Rollout]]:
        """Every full batch or, failing that, the fullest. A part batch costs as much as a full."""
        batches = []
        for call, waiting in self._waiting.items():
            size = observations_per_batch(self._worker_config.batch, call.K)
            while len(waiting) >= size:
                batches.append(waiting[:size])
                del waiting[:size]
        if not batches and (fullest := max(self._waiting.values(), key=len, default=None)):
            batches.append(fullest.copy())
            fullest.clear()
        return batches
