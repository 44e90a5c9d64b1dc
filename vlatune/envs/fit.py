"""Whether a policy and an environment belong together."""

import dataclasses
from collections.abc import Mapping

from vlatune.envs.base import EnvSpec, NamedEnv
from vlatune.errors import InputError, unknown_name_error
from vlatune.spec import PolicySpec, resolve_camera_alias


def require_fit(policy: PolicySpec, env: NamedEnv, renames: Mapping[str, str]) -> dict[str, str]:
    """The environment's name for each of the policy's cameras, or an error with each misfit."""
    for camera in renames:
        if camera not in policy.cameras:
            raise unknown_name_error(
                "camera of the policy", camera, policy.cameras, " (--camera POLICY=ENV)"
            )
    wanted = {camera: renames.get(camera, camera) for camera in policy.cameras}
    cameras = {ours: resolve_camera_alias(name, env.spec.cameras) for ours, name in wanted.items()}
    conflicts = policy.actions.conflicts_with(env.spec.actions)
    if policy.state_dim not in (None, env.spec.state_dim, *env.spec.shorter_states):
        conflicts.append(("state size", policy.state_dim, env.spec.state_dim))
    faults = [
        f"its {description} is {of_policy!r} and the environment's is {of_env!r}"
        for description, of_policy, of_env in conflicts
    ]
    absent = [name for name in cameras.values() if name not in env.spec.cameras]
    offered = ", ".join(env.spec.cameras) or "none"
    faults += [f"it needs the camera {name!r} and the environment has {offered}" for name in absent]
    if faults:
        fix = "Choose another --env or --model"
        if len(faults) == len(absent) and env.spec.cameras:
            fix = (
                "Match them with --camera POLICY=ENV or, for a slot that was empty in training, "
                "leave it out of a card's [cameras] table"
            )
        raise InputError(f"The policy does not fit {env.name}: {'; '.join(faults)}. {fix}.")
    return cameras


def with_action_kind(policy: PolicySpec, kind: str | None) -> PolicySpec:
    """`kind` is --action-kind, which stands in for a card and never overrules one."""
    if kind is None:
        return policy
    if policy.action_kind not in (None, kind):
        raise InputError(
            f"--action-kind is {kind}, and the model states {policy.action_kind}. Leave out the "
            "option, or correct the model's card or spec."
        )
    return dataclasses.replace(policy, action_kind=kind)


def with_env_defaults(policy: PolicySpec, env: EnvSpec) -> PolicySpec:
    """With the environment's facts wherever the policy states none."""
    policy = policy.with_actions(policy.actions.with_defaults_from(env.actions))
    return dataclasses.replace(policy, state_dim=policy.state_dim or env.state_dim)
