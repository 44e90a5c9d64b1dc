"""What is measured apart from the episodes: latency, spread, and that the policy is the same."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vlatune.analysis.latency import time_calls
from vlatune.analysis.spread import spread_radius
from vlatune.backends.base import Backend
from vlatune.control.scheduler import Setting
from vlatune.envs.base import Episode
from vlatune.errors import InputError, RunError, describe
from vlatune.spec import Array, Observation
from vlatune.sweep.batching import is_exact
from vlatune.sweep.rollout import Job
from vlatune.sweep.runner import Runner
from vlatune.sweep.store import Store

EPISODES, OBSERVATIONS = 4, 32
LARGE_EPISODES, LARGE_OBSERVATIONS = 2, 8  # each call of a large policy is dear
CAMERA_KEY = "images/"


class Probe(NamedTuple):
    obs: Observation  # that the policy meets at its default setting
    actions: Array  # its answers to them
    steps: float  # the mean length of those episodes


def probe_episodes(policy: Backend) -> int:
    return LARGE_EPISODES if policy.spec.large else EPISODES


def probe_policy(
    store: Store, policy: Backend, runner: Runner, episodes: Sequence[Episode]
) -> Probe:
    """Gathered once for a run.

    The stored answers expose a change that no hash sees, such as other weights behind a user's
    unchanged class.
    """
    stored = store.arrays("probe")
    if stored is None:
        count = LARGE_OBSERVATIONS if policy.spec.large else OBSERVATIONS
        obs, steps = gather(policy, runner, episodes, count)
        actions = _answers(policy, obs)
        if not _agree(policy, actions[:1], _answers(policy, obs.take(np.arange(1)))):
            raise InputError(
                "The policy gives other actions for the same observation and noise when it is "
                "asked again, alone. Put its dropout and batch norm in eval mode, and let it "
                "draw no random numbers of its own."
            )
        images = {CAMERA_KEY + name: frames for name, frames in obs.images.items()}
        arrays = {"state": obs.state, "prompt": np.array(obs.prompt), **images}
        store.put_arrays("probe", {**arrays, "actions": actions, "steps": steps})
        return Probe(obs, actions, steps)
    images = {name: stored.get(CAMERA_KEY + name, np.empty(0)) for name in policy.spec.cameras}
    obs = Observation(stored["state"], images, stored["prompt"].tolist())
    if not _agree(policy, stored["actions"], _answers(policy, obs)):
        raise store.differs(
            "the policy gives other actions for the same observations and noise, so its weights "
            "or its code have changed"
        )
    return Probe(obs, stored["actions"], float(stored["steps"]))


def measure(store: Store, policy: Backend, obs: Observation, cells: Sequence[Setting]) -> None:
    """Store the spread of each cell that lacks it, and time all cells together."""
    depths = {cell.depth: cell for cell in cells}
    for depth, timings in time_calls(policy, obs, list(depths)).items():
        store.put_fact(latency_key(depths[depth]), timings)
    for cell in cells:
        if store.fact(spread_key(cell)) is None:
            radius = spread_radius(policy, obs, cell.depth, cell.noise_mode.scale)
            store.put_fact(spread_key(cell), radius)


@contextlib.contextmanager
def first_contact() -> Iterator[None]:
    """A policy that raises at its first observations does not fit them, which is bad input."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(
            f"The policy does not run on this environment's observations: {describe(error)}. "
            "Fix it, or choose another --env."
        ) from error


def latency_key(cell: Setting) -> str:
    return f"latency_ms N={cell.N} {cell.solver}"


def spread_key(cell: Setting) -> str:
    return f"spread N={cell.N} {cell.solver} scale={cell.noise_mode.scale}"


def gather(
    policy: Backend, runner: Runner, episodes: Sequence[Episode], count: int
) -> tuple[Observation, float]:
    """Up to `count` observations, evenly spaced along `episodes`, and the episodes' mean steps."""
    default = Setting(policy.spec.s, policy.spec.N)
    jobs = [Job(default, episode, keep_observations=True) for episode in episodes]
    with first_contact():
        played = {record.job: record for records in runner.run(jobs) for record in records}
    obs = Observation.join([part for job in jobs if (part := played[job].observations)])
    rows = np.unique(np.linspace(0, len(obs) - 1, count).astype(int))
    return obs.take(rows), float(np.mean([len(record.rewards) for record in played.values()]))


def _answers(policy: Backend, obs: Observation) -> Array:
    # The legacy generator is the one whose stream NumPy promises never to change.
    noise = np.random.RandomState(0).standard_normal((len(obs), *policy.spec.noise_shape))
    return policy.sample(obs, 2, "euler", noise=noise)


def _agree(policy: Backend, before: Array, now: Array) -> bool:
    """Within rounding, and without the gripper: rounding can flip one that is open or shut."""
    rounding = 5e-2 if policy.dtype != torch.float32 else 1e-4 if is_exact(policy) else 1e-3
    gaps = np.delete(np.abs(now - before), policy.spec.gripper, axis=2)
    return bool(gaps.max(initial=0) <= rounding * np.abs(before).max() + 1e-6)
