"""The observations that `vlatune spread` samples at: from rollouts, or from recorded data."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vlatune.backends.base import Backend
from vlatune.data.demos import Demos
from vlatune.data.sources import read_demos
from vlatune.envs.base import EnvSpec, NamedEnv, task_named
from vlatune.envs.fit import require_fit
from vlatune.errors import InputError
from vlatune.spec import Array, Observation
from vlatune.sweep.initial_states import InitialStates
from vlatune.sweep.options import SpreadOptions
from vlatune.sweep.probe import collect_observations
from vlatune.sweep.setup import EvalSetup, load_policy, load_setup
from vlatune.workers.executor import local_executor
from vlatune.workers.runner import EpisodeRunner

OBSERVATIONS, LARGE_OBSERVATIONS = 128, 32
OBSERVATIONS_AN_EPISODE = 4


class ObservationBatch(NamedTuple):
    """A batch of observations."""

    obs: Observation
    episodes: Array  # [B], a number for the episode that each came from
    recorded: Array | None  # [B, H, A], the actions that followed
    steps_left: Array  # [B], of those, before the episode ended


def observation_source(options: SpreadOptions, loaded: Backend | None) -> "Rollouts | Recording":
    if options.data is None:
        return Rollouts(load_setup(options, loaded), options)
    if options.tasks:
        raise InputError("--tasks is for rollouts, and --data takes their place. Leave one out.")
    demos = read_demos(options.data)  # before a model loads
    return Recording(load_policy(options, loaded), demos, options)


def _wanted(options: SpreadOptions, policy: Backend) -> int:
    return options.observations or (LARGE_OBSERVATIONS if policy.spec.large else OBSERVATIONS)


class Rollouts:
    """What the policy meets at its default setting, across the tasks."""

    def __init__(self, setup: EvalSetup, options: SpreadOptions) -> None:
        if setup.env.robot:
            raise InputError("spread moves no arm. Give --data, such as `serve --record` keeps.")
        self.policy, self.scene = setup.policy, setup.env.name
        self._setup, self._options = setup, options
        env = setup.env.spec
        self._tasks = [task_named(name, env) for name in options.tasks or env.tasks]

    def gather(self, rows_a_call: int) -> tuple[int, Iterator[ObservationBatch]]:
        env, wanted = self._setup.env.spec, _wanted(self._options, self.policy)
        count = -(-wanted // OBSERVATIONS_AN_EPISODE)
        tasks = [self._tasks[n * len(self._tasks) // count] for n in range(count)]
        starts, episodes = InitialStates(env, self._options.seed, {}), []
        with (
            local_executor(self.policy, env, self._setup.worker_config()) as executor,
            executor.pool(env, self._options.workers, count) as pool,
        ):
            for task in dict.fromkeys(tasks):
                starts.extend(pool, task, tasks.count(task))
                episodes += [starts.episode(task, index) for index in range(tasks.count(task))]
            obs, origins, _ = collect_observations(
                self.policy, EpisodeRunner(pool, env, executor.batcher), episodes, wanted
            )
        batches = _batches(np.arange(len(obs)), rows_a_call)
        return len(obs), (
            ObservationBatch(obs.take(rows), origins[rows], None, rows) for rows in batches
        )


class Recording:
    """Steps drawn at random from the data. Only their own frames are read."""

    def __init__(self, policy: Backend, demos: Demos, options: SpreadOptions) -> None:
        self.policy, self.scene = policy, options.env or policy.spec.env
        self._demos, self._options = demos, options
        actions = demos.action.shape[1] or policy.spec.action_dim
        spec = EnvSpec(demos.state.shape[1], actions, 1, tuple(demos.cameras))
        described = NamedEnv(f"the data in {options.data}", spec, lambda: NotImplemented)
        self._cameras: Mapping[str, str] = require_fit(policy.spec, described, options.camera)

    def gather(self, rows_a_call: int) -> tuple[int, Iterator[ObservationBatch]]:
        steps = self._demos.steps_seen_by(list(self._cameras.values()))
        count = min(_wanted(self._options, self.policy), len(steps))
        chosen = np.random.default_rng(self._options.seed).choice(steps, count, replace=False)
        return count, self._sightings(np.sort(chosen), rows_a_call)

    def _sightings(self, steps: Array, rows_a_call: int) -> Iterator[ObservationBatch]:
        demos, spec, batches = self._demos, self.policy.spec, _batches(steps, rows_a_call)
        moments = [
            demos.observations(demos.earlier(steps, lag), self._cameras, list(map(len, batches)))
            for lag in range(spec.history, -1, -1)
        ]
        for rows, *past, now in zip(batches, *moments, strict=True):
            prompts = [prompt or self._options.prompt or "" for prompt in now.prompt or ()]
            acted = demos.past_actions(rows, spec.past_actions) if demos.action.size else None
            yield ObservationBatch(
                Observation(
                    now.state, now.images, prompts, past, acted if spec.past_actions else None
                ),
                np.searchsorted(demos.episode_ends, rows, side="right"),
                demos.chunks(rows, self.policy.spec.horizon) if demos.action.size else None,
                demos.steps_left(rows),
            )


def _batches(rows: Array, size: int) -> list[Array]:
    return np.array_split(rows, -(-len(rows) // size))
