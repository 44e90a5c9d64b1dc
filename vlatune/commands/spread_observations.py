"""The observations that `vlatune spread` samples at: from rollouts, or from recorded data.

B is the batch size, H the number of actions in a chunk, and A the size of one action. A lag is how
many control steps before the present a policy looks.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.backends.base import Backend
from vlatune.data.demos import Demos
from vlatune.data.sources import read_demos
from vlatune.envs.base import EnvSpec, NamedEnv, task_named
from vlatune.envs.fit import require_fit
from vlatune.errors import InputError
from vlatune.observation import Observation, recorded_past_camera
from vlatune.sweep.initial_states import InitialStates
from vlatune.sweep.options import SpreadOptions
from vlatune.sweep.probe import collect_observations
from vlatune.sweep.setup import EvalSetup, load_policy, load_setup
from vlatune.workers.executor import local_executor
from vlatune.workers.runner import EpisodeRunner

DEFAULT_OBSERVATIONS = 128
LARGE_POLICY_OBSERVATIONS = 32
OBSERVATIONS_PER_EPISODE = 4


class ObservationBatch(NamedTuple):
    """B observations, with the actions that followed them if they come from recorded data."""

    obs: Observation
    episode_numbers: Array  # [B]: which episode each observation is from
    recorded_actions: Array | None = None  # [B, H, A]
    steps_left: Array | None = None  # [B]: how many recorded actions precede the episode's end


class RolloutSource:
    """Observations from simulated episodes at the policy's default setting, across the tasks."""

    def __init__(self, setup: EvalSetup, options: SpreadOptions) -> None:
        if setup.is_on_robot:
            raise InputError(
                "`spread` cannot run on a real robot. Record with `vlatune serve --record DIR`, "
                "then pass `--data DIR`."
            )
        self.policy = setup.policy
        self.env_name = setup.env.name
        self._setup = setup
        self._options = options
        env = setup.env.spec
        self._tasks = [task_named(name, env) for name in options.tasks or env.tasks]

    def collect(self, batch_size: int) -> tuple[int, Iterator[ObservationBatch]]:
        """Run the episodes. Return the number of observations, and the observations in batches."""
        env = self._setup.env.spec
        observation_count = _observation_count(self._options, self.policy)
        episode_count = math.ceil(observation_count / OBSERVATIONS_PER_EPISODE)
        # Divide the episodes evenly among the tasks.
        episodes_per_task = Counter(
            self._tasks[number * len(self._tasks) // episode_count]
            for number in range(episode_count)
        )
        initial_states = InitialStates(env, self._options.seed, {})
        episodes = []
        with (
            local_executor(self.policy, env, self._setup.worker_config()) as executor,
            executor.pool(env, self._options.workers, episode_count) as pool,
        ):
            for task, count in episodes_per_task.items():
                initial_states.extend(pool, task, count)
                episodes += [initial_states.episode(task, index) for index in range(count)]
            runner = EpisodeRunner(pool, env, executor.batcher)
            sample = collect_observations(self.policy, runner, episodes, observation_count)
        batches = (
            ObservationBatch(sample.obs.take(rows), sample.episode_numbers[rows])
            for rows in _split_into_batches(np.arange(len(sample.obs)), batch_size)
        )
        return len(sample.obs), batches


class RecordingSource:
    """Observations at random steps of recorded data. Only the images that are needed are read."""

    def __init__(self, policy: Backend, demos: Demos, options: SpreadOptions) -> None:
        self.policy = policy
        self.env_name = options.env or policy.spec.env
        demos = demos.arranged_for(policy.spec.groups)
        self._demos = demos
        self._options = options
        # Describe the data as an environment, so that the same check matches it to the policy.
        data_spec = EnvSpec(
            state_dim=demos.state.shape[1],
            action_dim=demos.action.shape[1] or policy.spec.action_dim,
            max_steps=1,
            cameras=tuple(demos.cameras),
        )
        described = NamedEnv(f"the data in {options.data}", data_spec)
        self._cameras: Mapping[str, str] = require_fit(policy.spec, described, options.camera)
        # The rows of a server's recording are requests, which are many steps apart.
        is_of_requests = not demos.action.size
        if is_of_requests and policy.spec.past_actions and not policy.spec.history:
            raise InputError(
                f"The policy also reads its last {policy.spec.past_actions} actions, and "
                f"{options.data} has no actions. Use demonstrations, or leave out --data."
            )
        self._has_past_cameras = is_of_requests and policy.spec.history > 0
        if self._has_past_cameras:
            self._require_past_cameras()

    def _require_past_cameras(self) -> None:
        """Refuse a recording that lacks what the policy reads of earlier steps."""
        spec = self.policy.spec
        names = {name for lag in spec.lags for name in self._cameras_at(lag).values()}
        if spec.reads_past_states or spec.past_actions or not names <= set(self._demos.cameras):
            raise InputError(
                f"The policy also reads the observation from {spec.lags[0]} steps before, which "
                f"{self._options.data} lacks: it has no actions, so its rows may be any number of "
                "steps apart. Use demonstrations or, for a GR00T, record again with this vlatune."
            )

    def _cameras_at(self, lag: int) -> Mapping[str, str]:
        """Return the data's name for each of the policy's cameras, `lag` steps before a row."""
        if not lag or not self._has_past_cameras:
            return self._cameras
        return {name: recorded_past_camera(source, lag) for name, source in self._cameras.items()}

    def _steps_at(self, steps: Array, lag: int) -> Array:
        """Return the rows that hold what was observed `lag` steps before each of `steps`."""
        return steps if self._has_past_cameras else self._demos.earlier(steps, lag)

    def collect(self, batch_size: int) -> tuple[int, Iterator[ObservationBatch]]:
        """Choose the steps. Return their number, and their observations in batches."""
        usable_steps = self._demos.steps_with_frames(list(self._cameras.values()))
        count = min(_observation_count(self._options, self.policy), len(usable_steps))
        generator = np.random.default_rng(self._options.seed)
        steps = np.sort(generator.choice(usable_steps, count, replace=False))
        return count, self._read_batches(steps, batch_size)

    def _read_batches(self, steps: Array, batch_size: int) -> Iterator[ObservationBatch]:
        """Read the observations at `steps`, with as much history as the policy takes."""
        demos = self._demos
        spec = self.policy.spec
        has_actions = demos.action.size > 0
        step_batches = _split_into_batches(steps, batch_size)
        batch_sizes = [len(rows) for rows in step_batches]
        # Make one reader per step of history, oldest first, and one for the steps themselves.
        readers = [
            demos.observations(self._steps_at(steps, lag), self._cameras_at(lag), batch_sizes)
            for lag in (*spec.lags, 0)
        ]
        for rows, *past, current in zip(step_batches, *readers, strict=True):
            past_actions = None
            if has_actions and spec.past_actions:
                past_actions = demos.past_actions(rows, spec.past_actions)
            obs = Observation(
                state=current.state,
                images=current.images,
                prompt=[prompt or self._options.prompt or "" for prompt in current.prompt or ()],
                past=past,
                past_actions=past_actions,
            )
            yield ObservationBatch(
                obs=obs,
                episode_numbers=demos.episodes_at(rows),
                recorded_actions=demos.chunks(rows, spec.horizon) if has_actions else None,
                steps_left=demos.steps_left(rows),
            )


def observation_source(
    options: SpreadOptions, loaded: Backend | None
) -> RolloutSource | RecordingSource:
    """Load the policy, and return the recorded data that --data names, or else rollouts."""
    if options.data is None:
        return RolloutSource(load_setup(options, loaded), options)
    if options.tasks:
        raise InputError("--tasks is for rollouts, and --data takes their place. Leave one out.")
    demos = read_demos(options.data)  # first, so that bad data is reported before a slow model load
    return RecordingSource(load_policy(options, loaded), demos, options)


def _observation_count(options: SpreadOptions, policy: Backend) -> int:
    default = LARGE_POLICY_OBSERVATIONS if policy.spec.large else DEFAULT_OBSERVATIONS
    return options.observations or default


def _split_into_batches(rows: Array, max_size: int) -> list[Array]:
    return np.array_split(rows, math.ceil(len(rows) / max_size))
