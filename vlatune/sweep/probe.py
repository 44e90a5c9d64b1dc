"""What is measured apart from the episodes: latency, spread, and that the policy is the same."""

import contextlib
from collections.abc import Iterator, Sequence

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


def probe_observations(
    store: Store, policy: Backend, runner: Runner, task: str, seed: int
) -> Observation:
    """Observations that the policy meets at its default setting, gathered once for a run.

    Its answers to them are stored too. They expose a change that no hash sees, such as other
    weights behind a user's unchanged class.
    """
    stored = store.arrays("probe")
    if stored is None:
        obs = _gather(policy, runner, task, seed)
        images = {CAMERA_KEY + name: frames for name, frames in obs.images.items()}
        arrays = {"state": obs.state, "prompt": np.array(obs.prompt), **images}
        actions = _answers(policy, obs)
        if not _agree(policy, actions[:1], _answers(policy, obs.take(np.arange(1)))):
            raise InputError(
                "The policy gives other actions for the same observation and noise when it is "
                "asked again, alone. Put its dropout and batch norm in eval mode, and let it "
                "draw no random numbers of its own."
            )
        store.put_arrays("probe", {**arrays, "actions": actions})
        return obs
    images = {name: stored.get(CAMERA_KEY + name, np.empty(0)) for name in policy.spec.cameras}
    obs = Observation(stored["state"], images, stored["prompt"].tolist())
    if not _agree(policy, stored["actions"], _answers(policy, obs)):
        raise store.differs(
            "the policy gives other actions for the same observations and noise, so its weights "
            "or its code have changed"
        )
    return obs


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


def _gather(policy: Backend, runner: Runner, task: str, seed: int) -> Observation:
    default = Setting(policy.spec.s, policy.spec.N)
    episodes, count = (
        (LARGE_EPISODES, LARGE_OBSERVATIONS) if policy.spec.large else (EPISODES, OBSERVATIONS)
    )
    jobs = [Job(default, Episode(task, k, seed), keep_observations=True) for k in range(episodes)]
    with first_contact():
        seen = {r.job: r.observations for records in runner.run(jobs) for r in records}
    obs = Observation.join([part for job in jobs if (part := seen[job])])
    return obs.take(np.unique(np.linspace(0, len(obs) - 1, count).astype(int)))


def _answers(policy: Backend, obs: Observation) -> Array:
    # The legacy generator is the one whose stream NumPy promises never to change.
    noise = np.random.RandomState(0).standard_normal((len(obs), *policy.spec.noise_shape))
    return policy.sample(obs, 2, "euler", noise=noise)


def _agree(policy: Backend, before: Array, now: Array) -> bool:
    """Within rounding, and without the gripper: rounding can flip one that is open or shut."""
    rounding = 5e-2 if policy.dtype != torch.float32 else 1e-4 if is_exact(policy) else 1e-3
    gaps = np.delete(np.abs(now - before), policy.spec.gripper, axis=2)
    return bool(gaps.max(initial=0) <= rounding * np.abs(before).max() + 1e-6)
