"""The messages of GR00T's protocol, from N1.6 on.

The state and the actions travel as named groups, such as "x" and "gripper". Each array has the
shape [B, T, ...], where T counts time steps. An observation is either nested, as in
`{"state": {"x": ...}}`, or flat, as in `{"state.x": ...}`, and the reply follows its layout.

A server uses `modality_config`, `read_observation` and `write_actions`. A client uses
`write_observation` and `read_actions`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from vlatune.actions import LIBERO_ACTIONS
from vlatune.errors import InputError
from vlatune.spec import (
    INSTRUCTION_KEYS,
    Array,
    ModalityGroups,
    Observation,
    PolicySpec,
    strip_prefix,
)
from vlatune.wire.fields import RequestParser, has_text, read_numbers, require_map

LANGUAGE_KEY = "annotation.human.action.task_description"
# In a flat observation, the instruction may be under any key that starts with one of these.
FLAT_LANGUAGE_PREFIXES = ("annotation.", "language.", *INSTRUCTION_KEYS)
ANY_SIZE = 0  # the size of a state group, if the policy does not state it

POSE_GROUPS = {"x": 1, "y": 1, "z": 1, "roll": 1, "pitch": 1, "yaw": 1}
LIBERO_GROUPS = ModalityGroups(
    state=POSE_GROUPS | {"gripper": 2},
    action=POSE_GROUPS | {"gripper": 1},
    has_libero_gripper=True,
)
# These keys tell a client to decode a map as a ModalityConfig. Later versions of GR00T look for
# the first key, and earlier versions for the second.
MODALITY_CONFIG_MARKERS = {"__ModalityConfig__": True, "__ModalityConfig_class__": True}


def groups_of(policy: PolicySpec) -> ModalityGroups:
    """Return the groups in which a policy's state and actions are sent.

    These are the checkpoint's own groups if it has any, or LIBERO's for a LIBERO policy. Any other
    policy has one group called "state" and one called "action".
    """
    if policy.groups:
        return policy.groups
    has_libero_sizes = policy.state_dim == 8 and policy.action_dim == 7
    if has_libero_sizes and policy.action_meaning in (None, LIBERO_ACTIONS):
        return LIBERO_GROUPS
    return ModalityGroups(
        state={"state": policy.state_dim or ANY_SIZE}, action={"action": policy.action_dim}
    )


def modality_config(policy: PolicySpec, horizon: int) -> dict[str, Any]:
    """Return the reply to "get_modality_config": the keys and time steps of each modality."""
    groups = groups_of(policy)
    keys_by_modality = {
        "video": list(policy.cameras),
        "state": list(groups.state),
        "action": list(groups.action),
        "language": [LANGUAGE_KEY],
    }
    config = {}
    for modality, keys in keys_by_modality.items():
        steps = horizon if modality == "action" else 1
        fields = {"delta_indices": list(range(steps)), "modality_keys": keys}
        config[modality] = MODALITY_CONFIG_MARKERS | {"as_json": fields}
    return config


def read_observation(message: Mapping[Any, Any], parser: RequestParser) -> tuple[Observation, bool]:
    """Return a client's batch of observations, and whether its layout was flat.

    Only the last time step of each array is used.
    """
    state_groups: Mapping[Any, Any]
    videos: Mapping[Any, Any]
    language: list[Any] = []
    is_flat = "state" not in message
    if is_flat:
        state_groups = strip_prefix(message, "state.")
        videos = strip_prefix(message, "video.")
        for prefix in FLAT_LANGUAGE_PREFIXES:
            language.extend(strip_prefix(message, prefix).values())
    else:
        state_groups = require_map(message["state"], "state")
        videos = require_map(message.get("video", {}), "video")
        language.extend(require_map(message.get("language", {}), "language").values())
    state = _read_state(state_groups, groups_of(parser.policy).state)
    frames = {name: _last_frames(video) for name, video in videos.items()}
    prompts = next(filter(has_text, language), None)
    return parser.observation(state, frames, prompts), is_flat


def write_actions(actions: Array, groups: ModalityGroups, is_flat: bool) -> dict[str, Array]:
    """Split `actions` [B, H, A] into the named groups of a server's reply."""
    parts = _split_groups(actions, groups.action)
    if groups.has_libero_gripper:
        # LIBERO's -1 (open) is sent as 1, and its +1 (closed) as 0. The client converts them back.
        parts["gripper"] = (1 - parts["gripper"]) / 2
    return {_action_key(name, is_flat): part for name, part in parts.items()}


def write_observation(
    obs: Observation, groups: ModalityGroups, config: Mapping[str, Any], is_flat: bool
) -> dict[str, Any]:
    """Build the observation message for a server whose modality config is `config`.

    If the server expects a history, the current observation is repeated to fill it.
    """

    def add_time_axis(modality: str, parts: Mapping[str, Array]) -> dict[str, Array]:
        steps = len(config[modality]["delta_indices"])
        return {name: part[:, None].repeat(steps, axis=1) for name, part in parts.items()}

    videos = add_time_axis("video", obs.images)
    state_groups = add_time_axis("state", _split_groups(obs.state, groups.state))
    prompts = list(obs.prompt or [""] * len(obs))
    language_key = config["language"]["modality_keys"][0]
    if not is_flat:
        language = {language_key: [[text] for text in prompts]}
        return {"video": videos, "state": state_groups, "language": language}
    message: dict[str, Any] = {f"video.{name}": video for name, video in videos.items()}
    message |= {f"state.{name}": part for name, part in state_groups.items()}
    message[language_key] = prompts
    return message


def read_actions(reply: Mapping[str, Array], groups: ModalityGroups, is_flat: bool) -> Array:
    """Join the named groups of a server's reply into actions [B, H, A]."""
    parts = {name: reply[_action_key(name, is_flat)] for name in groups.action}
    if groups.has_libero_gripper:  # convert to LIBERO's -1 (open) or +1 (closed)
        parts["gripper"] = np.sign(1 - 2 * parts["gripper"])
    return np.concatenate(list(parts.values()), axis=2)


def _read_state(state_groups: Mapping[Any, Any], sizes: Mapping[str, int]) -> Array:
    """Join the last time step of each state group [B, T, size] into one state [B, D]."""
    parts = []
    for name, size in sizes.items():
        history = read_numbers(state_groups, name)
        if history.ndim != 3 or not history.size or size not in (ANY_SIZE, history.shape[2]):
            raise InputError(f"The state's {name!r} must have the shape [B, T, {size or 'D'}].")
        parts.append(history[:, -1])
    if len({len(part) for part in parts}) > 1:
        raise InputError("The state's groups differ in their batch size.")
    return np.concatenate(parts, axis=1)


def _last_frames(video: Any) -> Any:
    """Return the last time step of a video [B, T, height, width, 3].

    Any other value is returned unchanged, for `RequestParser` to check.
    """
    if isinstance(video, np.ndarray) and video.ndim == 5 and video.size:
        return video[:, -1]
    return video


def _action_key(group: str, is_flat: bool) -> str:
    return f"action.{group}" if is_flat else group


def _split_groups(values: Array, sizes: Mapping[str, int]) -> dict[str, Array]:
    """Split the last axis of `values` into named groups of the given sizes."""
    boundaries = np.cumsum(list(sizes.values()))[:-1]
    return dict(zip(sizes, np.split(values, boundaries, axis=-1), strict=True))
