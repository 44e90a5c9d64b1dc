"""Checks that a policy is compatible with an environment, and fills in what its spec omits.

A spec describes the cameras, state and actions of a policy or of an environment. An action kind
says whether the actions are targets or changes.
"""

import dataclasses
from collections.abc import Mapping

from vlatune.envs.base import EnvSpec, NamedEnv
from vlatune.envs.gripper_fit import require_gripper_fit
from vlatune.errors import InputError, unknown_name_error
from vlatune.observation import resolve_camera_alias
from vlatune.spec import PolicySpec


def require_fit(policy: PolicySpec, env: NamedEnv, renames: Mapping[str, str]) -> dict[str, str]:
    """Check that the policy's actions, gripper, state and cameras match the environment's.

    Args:
        renames: The user's --camera mapping, from the policy's camera names to the environment's.

    Returns:
        The environment's name for each of the policy's cameras.

    Raises:
        InputError: Listing every mismatch.
    """
    cameras = _match_cameras(policy, env.spec, renames)
    missing_cameras = [name for name in cameras.values() if name not in env.spec.cameras]
    conflicts = policy.actions.conflicts_with(env.spec.actions)
    if policy.state_dim not in (None, env.spec.state_dim, *env.spec.shorter_states):
        conflicts.append(("state size", policy.state_dim, env.spec.state_dim))
    if not conflicts and not missing_cameras:
        require_gripper_fit(policy, env)
        return cameras

    problems = [
        f"its {description} is {policy_value!r} and the environment's is {env_value!r}"
        for description, policy_value, env_value in conflicts
    ]
    available = ", ".join(env.spec.cameras) or "none"
    for name in missing_cameras:
        problems.append(f"it needs the camera {name!r} and the environment has {available}")
    if not conflicts and env.spec.cameras:
        fix = (
            "Match them with --camera POLICY=ENV or, for a slot that was empty in training, "
            "leave it out of a card's [cameras] table"
        )
    else:
        fix = "Choose another --env or --model"
    raise InputError(f"The policy does not fit {env.name}: {'; '.join(problems)}. {fix}.")


def _match_cameras(policy: PolicySpec, env: EnvSpec, renames: Mapping[str, str]) -> dict[str, str]:
    """Apply `renames` and the known aliases to each of the policy's camera names."""
    for camera in renames:
        if camera not in policy.cameras:
            raise unknown_name_error(
                "camera of the policy", camera, policy.cameras, " (--camera POLICY=ENV)"
            )
    return {
        camera: resolve_camera_alias(renames.get(camera, camera), env.cameras)
        for camera in policy.cameras
    }


def with_action_kind(policy: PolicySpec, kind: str | None) -> PolicySpec:
    """Return the spec with --action-kind applied. The option may not contradict the model."""
    if kind is None:
        return policy
    if policy.action_kind not in (None, kind):
        raise InputError(
            f"--action-kind is {kind}, and the model states {policy.action_kind}. Leave out the "
            "option, or correct the model's card or spec."
        )
    return dataclasses.replace(policy, action_kind=kind)


def with_env_defaults(policy: PolicySpec, env: EnvSpec) -> PolicySpec:
    """Fill in any unknown state size, action kind, rate or gripper from the environment."""
    policy = policy.with_actions(policy.actions.with_defaults_from(env.actions))
    return dataclasses.replace(policy, state_dim=policy.state_dim or env.state_dim)
