"""A run's protocol: the conditions that two runs must share for their episodes to be pooled.

The store keeps these conditions under the key "protocol", and refuses a command whose conditions
differ. The word has nothing to do here with a wire protocol, or with a benchmark's evaluation
rules (`--protocol`), although those rules are one of the conditions.
"""

import hashlib
import importlib.metadata
import json
import math
import platform
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from vlatune.backends.base import Backend
from vlatune.backends.placement import dtype_name
from vlatune.control.fingerprint import Fingerprint
from vlatune.models.fingerprint import fingerprint_of
from vlatune.observation import Observation
from vlatune.runs.store import Store
from vlatune.spec import PolicySpec
from vlatune.sweep.setup import EvalSetup


def protocol_of(setup: EvalSetup, seed: int) -> dict[str, Any]:
    """Return everything, besides the cell and the episode, that an outcome depends on."""
    policy = setup.policy
    return {
        "checkpoint": policy.checkpoint_hash(),
        "horizon": policy.spec.horizon,
        "cameras": list(setup.cameras.values()),
        # These decide how the robot holds still, which actions are blended, and how many
        # steps a measured delay has.
        "action_kind": policy.spec.action_kind,
        "gripper": list(policy.spec.gripper),
        "rate_hz": policy.spec.rate_hz,
        "device": policy.device_kind(),
        "dtype": dtype_name(policy.dtype),
        **setup.env.protocol(),
        "seed": seed,
        "prompt": setup.prompt,
    }


def require_no_corrections_since(store: Store, policy: Backend) -> None:
    """Refuse a run that an earlier vlatune began, if it gave this checkpoint other actions."""
    if not store.has_episodes():
        return
    calibration = store.arrays("probe")
    frames = Observation.from_arrays(calibration).images.values() if calibration else []
    has_square_frames = all(images.shape[1] == images.shape[2] for images in frames)
    stored = Fingerprint.parse(store.fact("fingerprint") or {})
    corrections = stored.corrections_since(policy.preprocessing_fingerprint(), has_square_frames)
    if corrections:
        raise store.differs(
            "an earlier vlatune began it, and this one runs the checkpoint differently: "
            + "; ".join(corrections)
        )


def check_and_store_fingerprint(store: Store, setup: EvalSetup, obs: Observation) -> Fingerprint:
    """Store and return the fingerprint: how the policy, its cameras and its robot are set up.

    Raise `InputError` if the run began with a policy that was set up differently.
    """
    image_sizes = [images.shape[1:3] for images in obs.images.values()]
    of_policy = fingerprint_of(setup.policy, store.fact("protocol")["checkpoint"])
    current = of_policy.model_copy(
        update={
            "camera_sources": {} if setup.policy.is_black_box else dict(setup.cameras),
            "cameras_offered": setup.env.spec.cameras,
            "frame_size": max(image_sizes, key=math.prod, default=None),
            "robot": dict(setup.env.robot_facts),
        }
    )
    stored = Fingerprint.parse(store.fact("fingerprint") or {})  # version 0.1.0 stored none
    # The protocol already fixes which camera feeds each of the policy's inputs, so the policy's
    # own names for those inputs are free to change.
    changes = stored.policy_changes(current.model_copy(update={"cameras": None}))
    if changes:
        raise store.differs("; ".join(changes))
    store.put_fact("fingerprint", current.model_dump(exclude_defaults=True))
    return current


def require_grip_was_kept(store: Store, policy: PolicySpec) -> None:
    """Refuse a run of version 0.1.0 in which the robot lost its grip while it waited for a chunk.

    With delta actions, that version sent zeros to a gripper that `action_meaning` mentioned and
    `gripper` did not list. Its episodes cannot be pooled with ones that keep the grip.
    """
    is_from_first_release = store.has_episodes() and not store.fact("fingerprint")
    if not is_from_first_release or policy.action_kind != "delta" or policy.gripper:
        return
    cells, tasks, episodes = store.extent()
    has_waited = any(
        store.tallies(cell, task, range(episodes)).get("held_steps")
        for cell in cells
        for task in tasks
    )
    if has_waited and policy.actions.infer_gripper():
        raise store.differs("its gripper was sent zeros while the robot waited for a chunk")


def file_label(name: str) -> str:
    """Shorten a model's or an environment's name to something that is safe in a file name."""
    return re.sub(r"\W+", "-", Path(name).name).strip("-")[:40]


def default_folder(model: str, setup: EvalSetup, protocol: Mapping[str, Any]) -> Path:
    """Return the run's folder for a command that has no --out.

    The name ends in a hash of the protocol, so repeating a command resumes its run, and changing a
    condition starts a new one. A black-box server does not reveal which checkpoint it holds, so its
    runs get a timestamp and are never resumed by default.
    """
    if setup.policy.is_black_box:
        suffix = datetime.now().strftime("%Y%m%d-%H%M%S")
    else:
        suffix = hashlib.sha256(json.dumps(protocol, sort_keys=True).encode()).hexdigest()[:10]
    return Path("reports", f"{file_label(model)}_{file_label(setup.env.name)}_{suffix}")


def versions() -> dict[str, str]:
    """Return the software versions to record with a command. They are not part of the protocol."""
    packages = {name: importlib.metadata.version(name) for name in ("vlatune", "torch", "numpy")}
    return {**packages, "python": platform.python_version(), "platform": platform.platform()}
