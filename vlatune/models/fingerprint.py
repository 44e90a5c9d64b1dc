"""Describe a policy for a fingerprint, which records what a profile was measured with.

A profile is the file in which `vlatune tune` saves the knobs that it chose.
"""

import json
from typing import Any

from vlatune.backends.base import Backend
from vlatune.control.fingerprint import Fingerprint


def fingerprint_of(policy: Backend, checkpoint: str) -> Fingerprint:
    """Return the policy's fingerprint. `checkpoint` is its hash, which is slow to compute."""
    spec = policy.spec
    action_facts = {"horizon": spec.horizon, "state_dim": spec.state_dim, **spec.actions.as_dict()}
    return Fingerprint(
        weights=checkpoint,
        hardware=policy.hardware_name(),
        preprocessing=policy.preprocessing_fingerprint(),
        actions={key: _without_numpy(value) for key, value in action_facts.items() if value},
        cameras=None if policy.is_black_box else spec.cameras,
    )


def _without_numpy(value: Any) -> Any:
    """Convert any NumPy numbers in a user's spec, since neither JSON nor TOML takes them."""
    return json.loads(json.dumps(value, default=lambda number: number.item()))
