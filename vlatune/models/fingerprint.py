"""A policy's part of a fingerprint."""

import dataclasses
import hashlib
import json
from typing import Any

from vlatune.backends.base import Backend
from vlatune.control.fingerprint import Fingerprint
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.recipe import PiProcessorConfig
from vlatune.models.vla.serialize import to_plain

# Stored fingerprints hold this sentence's tokens, so it must never change.
SENTENCE = "Pick up the black bowl, and put it in the top drawer: 0 17 255"


def fingerprint_of(policy: Backend, checkpoint: str) -> Fingerprint:
    """`checkpoint` is its hash, which is slow to compute."""
    spec = policy.spec
    stated = {"horizon": spec.horizon, "state_dim": spec.state_dim, **spec.actions.as_dict()}
    return Fingerprint(
        weights=checkpoint,
        hardware=policy.hardware_name(),
        preprocessing=_preprocessing(policy) if isinstance(policy, VlaBackend) else {},
        actions={key: _as_data(value) for key, value in stated.items() if value},
        cameras=None if policy.is_black_box else policy.spec.cameras,
    )


def _preprocessing(policy: VlaBackend) -> dict[str, Any]:
    """A card can change these. Any other policy's are in its weights' hash."""
    recipe = policy.recipe
    numbers = json.dumps(to_plain([recipe.state, recipe.actions, *recipe.action_steps]))
    tokens = policy.tokenizer(SENTENCE)["input_ids"]
    found = {
        "view": dataclasses.asdict(recipe.view),  # type: ignore[call-overload]
        "statistics": hashlib.sha256(numbers.encode()).hexdigest()[:16],
        "tokenizer": " ".join(map(str, tokens)),
    }
    if isinstance(recipe, PiProcessorConfig):
        found["prompt"] = dataclasses.asdict(recipe.prompt)
    return found


def _as_data(value: Any) -> Any:
    """A user's spec may hold NumPy's numbers, which neither JSON nor TOML takes."""
    return json.loads(json.dumps(value, default=lambda number: number.item()))
