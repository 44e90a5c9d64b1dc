"""Which of K sampled chunks to prefer. Only the part that will be executed counts."""

from collections.abc import Callable, Sequence

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array

# From candidates [K, n, A], the state [D] that they answer, and the plan [m, A] that they replace.
Score = Callable[[Array, Array, Array], Array]


def built_in_score(name: str, gripper: Sequence[int]) -> Score:
    def arm(actions: Array) -> Array:
        return np.delete(actions, gripper, axis=-1) if len(gripper) < actions.shape[-1] else actions

    def first(candidates: Array, state: Array, plan: Array) -> Array:
        return np.zeros(len(candidates))

    def medoid(candidates: Array, state: Array, plan: Array) -> Array:
        flat = arm(candidates).reshape(len(candidates), -1)
        return -np.linalg.norm(flat[:, None] - flat, axis=2).sum(axis=1)

    def closest(candidates: Array, state: Array, plan: Array) -> Array:
        shared = min(len(plan), candidates.shape[1])
        return -np.square(arm(candidates[:, :shared] - plan[:shared])).sum(axis=(1, 2))

    return {"first": first, "medoid": medoid, "closest": closest}[name]


def rank_candidates(score: Score, candidates: Array, state: Array, plan: Array) -> Array:
    """The candidates' indices, best first. Ties keep their order."""
    scores = np.asarray(score(candidates.copy(), state.copy(), plan.copy()), np.float64)
    if scores.shape != (len(candidates),) or np.isnan(scores).any():
        raise InputError(
            f"A score must give one number for each of the {len(candidates)} candidates, and no "
            f"NaN; it gave {scores!r:.80}."
        )
    return np.argsort(-scores, kind="stable")


def apply_correction(
    correct: Callable[[Array, Array], Array], candidates: Array, state: Array
) -> Array:
    changed = np.asarray(correct(candidates.copy(), state.copy()), np.float32)
    if changed.shape != candidates.shape or not np.isfinite(changed).all():
        raise InputError(
            f"A correction must give finite numbers of shape {list(candidates.shape)}."
        )
    return changed
