"""Score and rank the K candidate chunks that were sampled for one observation.

Shapes: H actions per chunk, A action dimensions, D state dimensions; n and m count actions too.
"""

from collections.abc import Callable

import numpy as np

from vlatune.actions import ActionSpace
from vlatune.arrays import Array
from vlatune.errors import InputError

# score(candidates, state, plan) returns K numbers, and the highest is best.
#   candidates [K, n, A]: only the part of each chunk that would be executed.
#   state [D]: the state for which they were sampled.
#   plan [m, A]: the rest of the old chunk, which they replace.
Score = Callable[[Array, Array, Array], Array]

# correct(candidates [K, H, A], state [D]) returns adjusted candidates of the same shape.
Correct = Callable[[Array, Array], Array]


def built_in_score(name: str, action_space: ActionSpace) -> Score:
    """Return the score function of the selector "first", "medoid" or "closest".

    Distances ignore the gripper, unless the action has no other dimension.
    """
    has_arm = len(action_space.gripper) < action_space.action_dim

    def arm_only(actions: Array) -> Array:
        return action_space.without_gripper(actions) if has_arm else actions

    def first(candidates: Array, state: Array, plan: Array) -> Array:
        """Give all candidates the same score, so that the first wins."""
        return np.zeros(len(candidates))

    def medoid(candidates: Array, state: Array, plan: Array) -> Array:
        """Prefer the candidate with the smallest total distance to the others."""
        vectors = arm_only(candidates).reshape(len(candidates), -1)
        distances = np.linalg.norm(vectors[:, None] - vectors, axis=2)  # [K, K]
        return -distances.sum(axis=1)

    def closest(candidates: Array, state: Array, plan: Array) -> Array:
        """Prefer the candidate with the smallest squared distance to the old plan."""
        overlap = min(len(plan), candidates.shape[1])
        differences = arm_only(candidates[:, :overlap] - plan[:overlap])
        return -np.square(differences).sum(axis=(1, 2))

    return {"first": first, "medoid": medoid, "closest": closest}[name]


def rank_candidates(score: Score, candidates: Array, state: Array, plan: Array) -> Array:
    """Return the candidates' indices, best first. Ties keep their order.

    `score` may be the user's code, so it gets copies and its result is checked.
    """
    scores = np.asarray(score(candidates.copy(), state.copy(), plan.copy()), np.float64)
    if scores.shape != (len(candidates),) or np.isnan(scores).any():
        raise InputError(
            f"A score must give one number for each of the {len(candidates)} candidates, and no "
            f"NaN; it gave {scores!r:.80}."
        )
    return np.argsort(-scores, kind="stable")


def apply_correction(correct: Correct, candidates: Array, state: Array) -> Array:
    """Run the user's correction on copies of its inputs, and return the checked result."""
    corrected = np.asarray(correct(candidates.copy(), state.copy()), np.float32)
    if corrected.shape != candidates.shape or not np.isfinite(corrected).all():
        raise InputError(
            f"A correction must give finite numbers of shape {list(candidates.shape)}."
        )
    return corrected
