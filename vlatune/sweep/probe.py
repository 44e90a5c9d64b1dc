"""What is measured apart from the episodes: the spread, and that the policy is the same."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from vlatune.backends.base import Backend, as_input_error, require_finite
from vlatune.backends.batching import is_batch_invariant
from vlatune.control.setting import Setting
from vlatune.envs.base import Episode
from vlatune.errors import InputError
from vlatune.runs.episodes import EpisodeJob
from vlatune.runs.metadata import RunMetadata
from vlatune.runs.store import Store
from vlatune.spec import Array, Observation
from vlatune.stats.spread import centered_noise, default_sample_count, radius
from vlatune.workers.runner import EpisodeRunner

OBSERVATIONS_A_CALL = 8
RAN_UNINSTRUCTED = (
    "its policy reads language and was given no instruction, so its episodes are wrong"
)


class CalibrationSet(NamedTuple):
    obs: Observation  # that the policy meets at its default setting
    actions: Array  # its answers to them
    effort: Array  # the mean steps, replans and simulator's seconds of those episodes


def load_calibration_set(
    store: Store, policy: Backend, look: Callable[[], tuple[Observation, Array]]
) -> CalibrationSet:
    """Gathered once for a run.

    The stored answers expose a change that no hash sees, such as other weights behind a user's
    unchanged class.
    """
    _require_same_server(store, policy)
    stored = store.arrays("probe")
    if stored is None:
        obs, effort = look()
        with as_input_error():
            actions = _answers(policy, obs)
        if not _agree(policy, actions[:1], _answers(policy, obs.take(np.arange(1)))):
            raise InputError(
                "The policy gives other actions for the same observation and noise when it is "
                "asked again, alone. Put its dropout and batch norm in eval mode, and let it "
                "draw no random numbers of its own."
            )
        store.put_arrays("probe", {**obs.arrays(), "actions": actions, "effort": effort})
        return CalibrationSet(obs, actions, effort)
    obs = Observation.from_arrays(stored)
    if policy.spec.reads_language and obs.lacks_instruction:
        raise store.differs(RAN_UNINSTRUCTED)
    if not _agree(policy, stored["actions"], _answers(policy, obs)):
        raise store.differs(
            "the policy gives other actions for the same observations and noise, so its weights "
            "or its code have changed"
        )
    return CalibrationSet(obs, stored["actions"], stored["effort"])


def depends_on_instruction(policy: Backend, obs: Observation, instruction: str) -> bool:
    """Whether the policy may act otherwise on `obs` once it is given this instruction."""
    if policy.spec.reads_language or policy.is_black_box:
        return True
    instructed = dataclasses.replace(obs, prompt=[instruction] * len(obs))
    return not _agree(policy, _answers(policy, obs), _answers(policy, instructed))


def measure_spread(
    store: Store, policy: Backend, obs: Observation, cells: Sequence[Setting]
) -> None:
    """Store what is lacking."""
    facts = RunMetadata(store)
    for cell in cells:
        if facts.spread(cell) is None:
            facts.put_spread(cell, _spread(policy, obs, cell))


def collect_observations(
    policy: Backend, runner: EpisodeRunner, episodes: Sequence[Episode], count: int
) -> tuple[Observation, Array, Array]:
    """Up to `count` observations along `episodes`, which one each is from, and their effort."""
    default = Setting(policy.spec.s, policy.spec.N)
    places = {EpisodeJob(default, one, keep_observations=True): n for n, one in enumerate(episodes)}
    parts, efforts, share = {}, [], -(-count // len(episodes))
    with as_input_error():
        for record in itertools.chain.from_iterable(runner.run(places)):
            seen = record.observations
            assert seen is not None
            # Evenly spaced, and offset so that the episodes do not all give the same moments.
            offset = (places[record.job] + 0.5) / len(episodes)
            rows = ((np.arange(share) + offset) * len(seen) / share).astype(int)
            parts[places[record.job]] = seen.take(np.unique(rows))
            efforts.append((len(record.rewards), record.replans, record.seconds))
    ordered = [parts[place] for place in sorted(parts)]
    origins = np.repeat(np.arange(len(ordered)), list(map(len, ordered)))[:count]
    return (
        Observation.join(ordered).take(np.arange(len(origins))),
        origins,
        np.mean(efforts, axis=0),
    )


def _spread(policy: Backend, obs: Observation, cell: Setting) -> float:
    """The draws are the same at every call, so that two settings differ by nothing else."""
    generator, spec, radii = np.random.default_rng(0), policy.spec, []
    for rows in np.array_split(np.arange(len(obs)), -(-len(obs) // OBSERVATIONS_A_CALL)):
        noise = centered_noise(
            generator, (len(rows), default_sample_count(spec), *spec.noise_shape)
        )
        solver_configs = [cell.solver_config] * len(rows)
        chunks = policy.draw_chunks(obs.take(rows), solver_configs, noise * cell.noise_mode.scale)
        require_finite(chunks.normalised, solver_configs)
        radii.append(radius(np.delete(chunks.normalised, spec.gripper, axis=3)))
    return float(np.concatenate(radii).mean())


def _answers(policy: Backend, obs: Observation) -> Array:
    # The legacy generator is the one whose stream NumPy promises never to change.
    noise = np.random.RandomState(0).standard_normal((len(obs), *policy.spec.noise_shape))
    return policy.sample(obs, None if "N" in policy.spec.fixed else 2, noise=noise)


def _require_same_server(store: Store, policy: Backend) -> None:
    now = policy.served()
    before = store.fact("server") or now
    for key in {**before, **now}:
        if before.get(key) != now.get(key):
            raise store.differs(
                f"the server's {key} was {before.get(key)!r} and is now {now.get(key)!r}"
            )
    if now:
        store.put_fact("server", now)


def _agree(policy: Backend, before: Array, now: Array) -> bool:
    """Within rounding, which can also flip a gripper that is open or shut, but only rarely."""
    if policy.is_black_box:
        return True
    rounding = (
        5e-2 if policy.dtype != torch.float32 else 1e-4 if is_batch_invariant(policy) else 1e-3
    )
    sizes = np.abs(before).max(axis=(0, 1))
    widest = rounding * sizes.max()
    # A dimension in small units, beside one in large units, must not be free to change its sign.
    margins = np.clip(sizes / 2, widest / 100, widest) + 1e-6
    differs = ~(np.abs(now - before) <= margins)
    gripper = list(policy.spec.gripper)
    flips = differs[..., gripper].sum(axis=(0, 1))
    allowed = math.ceil(rounding * differs[..., 0].size)
    return not np.delete(differs, gripper, axis=2).any() and bool((flips <= allowed).all())
