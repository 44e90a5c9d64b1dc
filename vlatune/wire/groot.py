"""GR00T's messages, from N1.6 on: the state and the actions travel as named groups."""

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
from vlatune.wire.fields import RequestParser, as_dict, has_text, numbers

LANGUAGE = "annotation.human.action.task_description"
POSE = dict.fromkeys(("x", "y", "z", "roll", "pitch", "yaw"), 1)
LIBERO = ModalityGroups(POSE | {"gripper": 2}, POSE | {"gripper": 1}, has_libero_gripper=True)
MARKERS = {"__ModalityConfig__": True, "__ModalityConfig_class__": True}  # later and earlier


def groups_of(policy: PolicySpec) -> ModalityGroups:
    """The checkpoint's own, or LIBERO's for a policy of that kind, or else one of each."""
    is_libero = (policy.state_dim, policy.action_dim) == (8, 7)
    if is_libero and not policy.groups and policy.action_meaning in (None, LIBERO_ACTIONS):
        return LIBERO
    return policy.groups or ModalityGroups(
        {"state": policy.state_dim or 0}, {"action": policy.action_dim}
    )


def modality_config(policy: PolicySpec, horizon: int) -> dict[str, Any]:
    groups = groups_of(policy)
    keys = {"video": policy.cameras, "state": groups.state, "action": groups.action}
    config = {}
    for kind, names in (keys | {"language": [LANGUAGE]}).items():
        steps = list(range(horizon if kind == "action" else 1))
        config[kind] = MARKERS | {"as_json": {"delta_indices": steps, "modality_keys": list(names)}}
    return config


def read_observation(message: Mapping[Any, Any], reader: RequestParser) -> tuple[Observation, bool]:
    """A batch, and whether it came flat. Of a history [B, T, ...], the last entry is used."""
    state: Mapping[Any, Any]
    video: Mapping[Any, Any]
    language: dict[Any, Any]
    if is_flat := "state" not in message:
        state, video = strip_prefix(message, "state."), strip_prefix(message, "video.")
        language = {}
        for prefix in ("annotation.", "language.", *INSTRUCTION_KEYS):
            language |= {
                prefix + key: texts for key, texts in strip_prefix(message, prefix).items()
            }
    else:
        state, video = (as_dict(message.get(kind, {}), kind) for kind in ("state", "video"))
        language = dict(as_dict(message.get("language", {}), "language"))
    parts = []
    for name, size in groups_of(reader.policy).state.items():
        part = numbers(state, name)
        if part.ndim != 3 or not part.size or size not in (0, part.shape[2]):
            raise InputError(f"The state's {name!r} must have the shape [B, T, {size or 'D'}].")
        parts.append(part[:, -1])
    if len({len(part) for part in parts}) > 1:
        raise InputError("The state's groups differ in their batch size.")
    films = {k: v for k, v in video.items() if isinstance(v, np.ndarray) and v.ndim == 5 and v.size}
    frames = {**video, **{name: film[:, -1] for name, film in films.items()}}
    prompts = next(filter(has_text, language.values()), None)
    return reader.observation(np.concatenate(parts, axis=1), frames, prompts), is_flat


def write_actions(actions: Array, groups: ModalityGroups, is_flat: bool) -> dict[str, Array]:
    parts = _split(actions, groups.action)
    if groups.has_libero_gripper:  # the client turns 1 for open into LIBERO's −1
        parts["gripper"] = (1 - parts["gripper"]) / 2
    return {"action." * is_flat + name: part for name, part in parts.items()}


def write_observation(
    obs: Observation, groups: ModalityGroups, config: Mapping[str, Any], is_flat: bool
) -> dict[str, Any]:
    """For a server with that modality `config`. The present stands in for any history."""

    def over_time(kind: str, parts: Mapping[str, Array]) -> dict[str, Array]:
        count = len(config[kind]["delta_indices"])
        return {name: part[:, None].repeat(count, axis=1) for name, part in parts.items()}

    video, state = (
        over_time("video", obs.images),
        over_time("state", _split(obs.state, groups.state)),
    )
    prompts, key = list(obs.prompt or [""] * len(obs)), config["language"]["modality_keys"][0]
    if not is_flat:
        return {"video": video, "state": state, "language": {key: [[text] for text in prompts]}}
    flat = {f"video.{k}": v for k, v in video.items()} | {f"state.{k}": v for k, v in state.items()}
    return flat | {key: prompts}


def read_actions(reply: Mapping[str, Array], groups: ModalityGroups, is_flat: bool) -> Array:
    parts = {name: reply["action." * is_flat + name] for name in groups.action}
    if groups.has_libero_gripper:
        parts["gripper"] = np.sign(1 - 2 * parts["gripper"])
    return np.concatenate(list(parts.values()), axis=2)


def _split(values: Array, sizes: Mapping[str, int]) -> dict[str, Array]:
    edges = np.cumsum(list(sizes.values()))[:-1]
    return dict(zip(sizes, np.split(values, edges, axis=-1), strict=True))
