"""The episode loop inside a worker: environments and their schedulers, with no policy and no I/O.

An episode runs until its scheduler needs a new action chunk (a *replan*), and then pauses. The
worker batches the paused episodes' observations into requests, and resumes them with the answers.
This is the hot loop of a sweep, so keep the work per step small.

Chunks [B, K, H, A] are K samples of H actions of size A, for each of B episodes. A setting is one
value for each tunable knob, such as the number of actions that are executed from each chunk.
"""

import functools
import gc
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.control.requests import InferenceRequest, build_request, observations_per_batch
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import BatchKey, Setting
from vlatune.control.tallies import episode_tallies
from vlatune.envs.base import Environment, Step, checked_copy, summarize_reset
from vlatune.envs.data_files import DataFiles
from vlatune.errors import InputError, describe_error
from vlatune.observation import Observation
from vlatune.runs.episodes import EpisodeJob, EpisodeResult
from vlatune.spec import PolicySpec
from vlatune.workers.history import StepHistory

STEP_COST = 3  # A simulator step costs about as much as this many network evaluations.
# A discarded scene is a reference cycle that holds native memory. Python's garbage collector cannot
# see how large that is and would run too seldom, so the worker runs it itself.
EPISODES_BETWEEN_COLLECTIONS = 64
# When a run on a user's own environment resumes, it checks that this many episodes of each task
# still start and unfold as they did.
CHECKED_EPISODES = 4


class WorkerReply(NamedTuple):
    """What a worker returns from `VectorRollout.advance`."""

    requests: list[InferenceRequest]  # The batches of observations that now need action chunks.
    records: list[EpisodeResult]  # The episodes that have just finished.
    partial_progress: float  # Work done on unfinished episodes, as in `estimated_episode_cost`.


def estimated_episode_cost(setting: Setting) -> float:
    """Return an episode's relative cost (network evaluations per step), to estimate time left."""
    return STEP_COST + setting.nfe_per_step * setting.K


class WorkerConfig(NamedTuple):
    """What a worker needs to know about the run. It is sent once, when the worker starts."""

    make_env: Callable[[], Environment]
    policy: PolicySpec | None = None  # None for a worker that only serves `call_with_env`.
    cameras: Mapping[str, str] = {}  # Maps the policy's camera names to the environment's.
    prompt: str = ""  # The instruction to use if the environment gives none.
    batch: int = 1  # The batch size: the most chunks that one request may ask for.
    state_size: int | None = None  # Set if the policy takes only the state's first numbers.
    is_own_env: bool = False  # Whether the environment is the user's own code, and not built in.


_cached_hooks = functools.cache(Hooks.of)


class Rollout:
    """An episode in progress, which pauses whenever its scheduler needs an action chunk.

    Attributes:
        replan: The scheduler's pending request for a chunk.
        recent_steps: The steps that the policy observes: its history, then the current step.
        work_done: The part of `estimated_episode_cost` that has been spent.
    """

    def __init__(self, job: EpisodeJob, env: Environment, worker_config: WorkerConfig) -> None:
        policy = worker_config.policy
        if policy is None:
            raise ValueError("a worker cannot run episodes, because its WorkerConfig has no policy")
        episode = job.episode
        self.job = job
        self.env = env
        self._worker_config = worker_config
        self._cameras = tuple(dict.fromkeys(worker_config.cameras.values()))
        first_step = checked_copy(env.reset(episode, self._cameras), env.spec, self._cameras)
        noise_key = (episode.seed, episode.task, episode.index)
        self._scheduler = Scheduler(
            job.setting, policy, noise_key, _cached_hooks(job.setting), env.safety_filter
        )
        self.recent_steps = [first_step] * (1 + policy.history)
        self._history = None
        if policy.history:
            has_safety_filter = env.safety_filter is not None
            self._history = StepHistory(first_step, job.setting, policy, has_safety_filter)
        self.prompt = _choose_instruction(job, first_step, worker_config.prompt, policy)
        self._start_summary = None
        if worker_config.is_own_env and episode.index < CHECKED_EPISODES:
            self._start_summary = summarize_reset(first_step)
        self.replan = self._scheduler.replan(first_step.state)
        self.work_done = 0.0
        self._work_per_step = estimated_episode_cost(job.setting) / env.spec.max_steps
        self._last_step = first_step
        self._seconds = 0.0
        self._actions: list[Array] = []
        self._rewards: list[float] = []
        self._kept_observations: list[Observation] = []

    def execute(self, candidates: Array) -> bool:
        """Run the episode up to its next replan, and return whether it has ended instead.

        `candidates`, [K, H, A], are the action chunks that answer the pending `replan`.
        """
        if self.job.keep_observations:
            self._kept_observations.append(_request_for([self], self._worker_config).obs)
        scheduler = self._scheduler
        started = time.perf_counter()
        steps_left = self.env.spec.max_steps - len(self._rewards)
        # With an inference delay, the robot keeps acting until the new chunk arrives.
        during_delay = scheduler.take(min(scheduler.delay, steps_left))
        scheduler.receive(candidates.copy())  # A view would keep the whole batch in memory.
        after_delay = scheduler.take(steps_left - len(during_delay))
        actions = np.concatenate([during_delay, after_delay])
        reaches_step_limit = len(actions) == steps_left
        steps = self._step_env(actions.copy(), () if reaches_step_limit else self._cameras)
        self._actions.append(actions[: len(steps)])
        self._rewards += [step.reward for step in steps]
        self._last_step = steps[-1]
        self._seconds += time.perf_counter() - started
        self.work_done += self._work_per_step * len(steps)
        if reaches_step_limit or self._last_step.success or self._last_step.failure:
            return True
        self.replan = scheduler.replan(self.recent_steps[-1].state)
        return False

    def _step_env(self, actions: Array, cameras: Sequence[str]) -> list[Step]:
        """Run `actions`, [n, A], and return their steps, which are fewer if the episode ends."""
        if self._history:
            return self._step_env_with_history(self._history, actions, cameras)
        steps = list(self.env.run(actions, cameras))
        if not (steps[-1].success or steps[-1].failure):
            self.recent_steps[0] = checked_copy(steps[-1], self.env.spec, cameras)
        return steps

    def _step_env_with_history(
        self, history: StepHistory, actions: Array, cameras: Sequence[str]
    ) -> list[Step]:
        """Do as `_step_env`, and keep the steps that the policy will look back to.

        `Environment.run` renders only its last step, so each of those steps ends a call.
        """
        start = len(self._rewards)
        end = start + len(actions)
        is_last_run = end == self.env.spec.max_steps
        steps: list[Step] = []
        for number in [end] if is_last_run else history.steps_to_render(start, end):
            steps += self.env.run(actions[len(steps) : number - start], cameras)
            if is_last_run or steps[-1].success or steps[-1].failure:
                return steps
            history.add(number, checked_copy(steps[-1], self.env.spec, cameras))
        self.recent_steps = history.observed_at(end)
        return steps

    def result(self) -> EpisodeResult:
        """Return the record of the episode, once it has ended."""
        rewards = np.array(self._rewards, np.float64)
        actions = np.concatenate(self._actions)
        if not np.isfinite(rewards).all():
            raise ValueError("the environment gave a NaN or infinite reward")
        env_tallies = {name: np.asarray(value).item() for name, value in self.env.tallies().items()}
        observations = None
        if self._kept_observations:
            observations = Observation.join(self._kept_observations)
        return EpisodeResult(
            job=self.job,
            success=bool(self._last_step.success),
            replans=self._scheduler.replans.total(),
            actions=actions,
            rewards=rewards,
            tallies=episode_tallies(self._scheduler, actions) | env_tallies,
            seconds=self._seconds,
            observations=observations,
            start=self._start_summary,
        )


def _choose_instruction(
    job: EpisodeJob, first_step: Step, fallback: str, policy: PolicySpec
) -> str:
    """Return the first instruction that is not blank: the job's, the environment's or --prompt."""
    for text in (job.prompt, first_step.prompt, fallback):
        if text and text.strip():
            return text
    if policy.reads_language:
        raise InputError(
            f"The policy needs an instruction, and the environment gives none for the task "
            f"{job.episode.task!r}. Give it with --prompt, or as Step(..., prompt=...) at reset."
        )
    return ""


def _request_for(rollouts: Sequence[Rollout], worker_config: WorkerConfig) -> InferenceRequest:
    """Batch the observations and pending replans of paused episodes into one request."""

    def observe(
        position: int, prompt: Sequence[str] | None = None, past: Sequence[Observation] = ()
    ) -> Observation:
        steps = [rollout.recent_steps[position] for rollout in rollouts]
        images = {
            policy_name: np.array([step.images[env_name] for step in steps])
            for policy_name, env_name in worker_config.cameras.items()
        }
        state = np.array([step.state for step in steps])
        return Observation(state[:, : worker_config.state_size], images, prompt, past)

    history = len(rollouts[0].recent_steps) - 1
    past = [observe(position) for position in range(history)]
    current = observe(-1, [rollout.prompt for rollout in rollouts], past)
    return build_request(current, [rollout.replan for rollout in rollouts])


class VectorRollout:
    """Runs several episodes side by side in one worker, so that their requests fill batches."""

    def __init__(self, worker_config: WorkerConfig) -> None:
        self._worker_config = worker_config
        self._data_files = DataFiles() if worker_config.is_own_env else None
        self._envs: list[Environment] = []
        self._idle_envs = [self._new_env()]
        # Paused episodes that are not in a request yet, grouped by what can share a batch.
        self._waiting: defaultdict[BatchKey, list[Rollout]] = defaultdict(list)
        self._requested: list[list[Rollout]] = []  # The episodes in each of the last requests.
        self._episodes_since_collection = 0

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> WorkerReply:
        """Resume the episodes that `answers` are for, start `jobs`, and return the next requests.

        `answers` holds an array of chunks, [B, K, H, A], for each request in the previous reply.
        """
        records = self._resume(answers)
        if records and self._data_files:
            records[0] = records[0]._replace(files=self._data_files.so_far())
        self._episodes_since_collection += len(records)
        if self._episodes_since_collection >= EPISODES_BETWEEN_COLLECTIONS:
            self._episodes_since_collection = 0
            gc.collect()
        for job in jobs:
            env = self._idle_envs.pop() if self._idle_envs else self._new_env()
            rollout = Rollout(job, env, self._worker_config)
            self._waiting[rollout.replan.batch_key].append(rollout)
        partial_progress = sum(
            rollout.work_done for group in self._waiting.values() for rollout in group
        )
        self._requested = self._take_batches()
        requests = [_request_for(batch, self._worker_config) for batch in self._requested]
        return WorkerReply(requests, records, partial_progress)

    def call_with_env(self, function: Callable[[Environment, Any], Any], item: Any) -> Any:
        """Return `function(env, item)`. Call this only while no episode is running."""
        return function(self._idle_envs[-1], item)

    def close(self) -> None:
        """Close every environment, even if one of them fails to close."""
        for env in self._envs:
            try:
                env.close()
            except Exception as error:
                message = f"Closing the environment failed with {describe_error(error)}"
                print(message, file=sys.stderr)

    def _resume(self, answers: Sequence[Array]) -> list[EpisodeResult]:
        """Run each answered episode up to its next replan, and return those that ended instead."""
        records = []
        for batch, chunks in zip(self._requested, answers, strict=True):
            for rollout, candidates in zip(batch, chunks, strict=True):
                has_ended = rollout.execute(candidates)
                if has_ended:
                    records.append(rollout.result())
                    self._idle_envs.append(rollout.env)
                else:
                    self._waiting[rollout.replan.batch_key].append(rollout)
        return records

    def _new_env(self) -> Environment:
        env = self._worker_config.make_env()
        self._envs.append(env)
        return env

    def _take_batches(self) -> list[list[Rollout]]:
        """Remove and return every full batch of waiting episodes, or the fullest if none is full.

        A partial batch costs as much to compute as a full one, so it waits as long as it can.
        """
        batches = []
        for batch_key, waiting in self._waiting.items():
            size = observations_per_batch(self._worker_config.batch, batch_key.K)
            while len(waiting) >= size:
                batches.append(waiting[:size])
                del waiting[:size]
        if not batches:
            fullest = max(self._waiting.values(), key=len, default=None)
            if fullest:
                batches.append(fullest.copy())
                fullest.clear()
        return batches
