"""What two runs must share to be pooled, and what is only recorded."""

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

from vlatune.backends.placement import dtype_name
from vlatune.control.fingerprint import Fingerprint
from vlatune.models.fingerprint import fingerprint_of
from vlatune.runs.store import Store
from vlatune.spec import Observation, PolicySpec
from vlatune.sweep.setup import EvalSetup


def protocol_of(setup: EvalSetup, seed: int) -> dict[str, Any]:
    """Everything, besides the cell and the episode, that an outcome depends on."""
    policy, env, cameras, prompt, _ = setup
    return {
        "checkpoint": policy.checkpoint_hash(),
        "horizon": policy.spec.horizon,
        "cameras": list(cameras.values()),
        # These decide how the robot holds still, what is blended, and a measured delay.
        "action_kind": policy.spec.action_kind,
        "gripper": list(policy.spec.gripper),
        "rate_hz": policy.spec.rate_hz,
        "device": policy.device_kind(),
        "dtype": dtype_name(policy.dtype),
        **env.protocol(),
        "seed": seed,
        "prompt": prompt,
    }


def keep_fingerprint(store: Store, setup: EvalSetup, obs: Observation) -> Fingerprint:
    """Store this command's, unless the run began with a policy that was set up otherwise."""
    sizes = [frames.shape[1:3] for frames in obs.images.values()]
    now = fingerprint_of(setup.policy, store.fact("protocol")["checkpoint"]).model_copy(
        update={
            "camera_sources": {} if setup.policy.is_black_box else dict(setup.cameras),
            "cameras_offered": setup.env.spec.cameras,
            "frame_size": max(sizes, key=math.prod, default=None),
            "robot": dict(setup.env.robot_facts),
        }
    )
    before = Fingerprint.parse(store.fact("fingerprint") or {})  # version 0.1.0 stored none
    # The protocol has what fed each of the policy's inputs, so their names may change.
    if changes := before.policy_changes(now.model_copy(update={"cameras": None})):
        raise store.differs("; ".join(changes))
    store.put_fact("fingerprint", now.model_dump(exclude_defaults=True))
    return now


def require_grip_was_kept(store: Store, policy: PolicySpec) -> None:
    """Version 0.1.0 sent zeros to a waiting gripper that only the action's meaning named."""
    is_older = store.has_episodes() and not store.fact("fingerprint")
    if not is_older or policy.action_kind != "delta" or policy.gripper:
        return
    cells, tasks, episodes = store.extent()
    tallies = (store.tallies(cell, task, range(episodes)) for cell in cells for task in tasks)
    if any(one.get("held_steps") for one in tallies) and policy.actions.infer_gripper():
        raise store.differs("its gripper was sent zeros while the robot waited for a chunk")


def file_label(name: str) -> str:
    """A model's or an environment's name, fit for a file's."""
    return re.sub(r"\W+", "-", Path(name).name).strip("-")[:40]


def default_folder(model: str, setup: EvalSetup, protocol: Mapping[str, Any]) -> Path:
    """The same for the same protocol, so that a command resumes, and new for any other.

    Nothing shows which checkpoint another maker's server holds, so its runs are never the same.
    """
    mark = hashlib.sha256(json.dumps(protocol, sort_keys=True).encode()).hexdigest()[:10]
    if setup.policy.is_black_box:
        mark = datetime.now().strftime("%Y%m%d-%H%M%S")
    return Path("reports", f"{file_label(model)}_{file_label(setup.env.name)}_{mark}")


def versions() -> dict[str, str]:
    packages = {name: importlib.metadata.version(name) for name in ("vlatune", "torch", "numpy")}
    return {**packages, "python": platform.python_version(), "platform": platform.platform()}
