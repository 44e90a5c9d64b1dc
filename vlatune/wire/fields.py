"""Validate the values in a client's request, and build an `Observation` from them.

A request may hold anything, so every type and size is checked before a policy sees it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.observation import INSTRUCTION_KEYS, Observation, resolve_camera_alias
from vlatune.spec import PolicySpec

MAX_IMAGE_SIDE = 4096  # pixels
MAX_ASPECT_RATIO = 8
MAX_STATE_DIM = 10_000
MAX_PROMPT_LENGTH = 10_000  # characters
MAX_ROWS = 256  # observations per request


class RequestParser(NamedTuple):
    """Builds observations for one served policy from the values that clients send."""

    policy: PolicySpec
    cameras: Mapping[str, str]  # maps a policy's camera name to the clients' name, if they differ
    prompt: str  # the instruction for a request that has none
    own_names: frozenset[str] = frozenset()  # mapped cameras that may also use the policy's name

    def observation(self, state: Array, frames: Mapping[Any, Any], prompts: Any) -> Observation:
        """Validate a client's values, and return them as an observation.

        Args:
            state: Numbers of shape [B, D].
            frames: Images [B, height, width, 3] by the client's camera names. Cameras that the
                policy does not read are ignored.
            prompts: B instructions, or None.
        """
        if state.ndim != 2 or len(state) > MAX_ROWS or state.shape[1] > MAX_STATE_DIM:
            raise InputError(f"The state has the wrong shape, or over {MAX_ROWS} rows.")
        batch_size, state_dim = state.shape
        if self.policy.state_dim not in (None, state_dim):
            raise InputError(
                f"The policy takes a state of {self.policy.state_dim} numbers, not {state_dim}."
            )
        images = {camera: self._camera_frames(camera, frames) for camera in self.policy.cameras}
        if prompts is None:
            prompts = [None] * batch_size
        # Observation checks the length of a list.
        if not isinstance(prompts, list) and np.shape(prompts)[:1] != (batch_size,):
            raise InputError("The prompts must be a list, with one for each observation.")
        texts = [_prompt_text(prompt) or self.prompt for prompt in prompts]
        return Observation(state, images, texts)

    def offered_name(self, camera: str, offered: Mapping[Any, Any]) -> str:
        """Return the name under which a client sent the policy's `camera`."""
        name = resolve_camera_alias(self.cameras.get(camera, camera), offered)
        if name not in offered and camera in self.own_names:
            name = resolve_camera_alias(camera, offered)
        if name not in offered:
            raise InputError(
                f"The policy needs the camera {name!r}; the request has {list(offered)!a:.200}. "
                "Send it, or start the server with --camera POLICY=CLIENT."
            )
        return name

    def _camera_frames(self, camera: str, offered: Mapping[Any, Any]) -> Array:
        """Find the frames for the policy's `camera`, and return them as [B, height, width, 3]."""
        name = self.offered_name(camera, offered)
        frames = offered[name]
        if not isinstance(frames, np.ndarray) or frames.ndim != 4:
            raise InputError(f"The camera {name!r} must be a uint8 array, [H, W, 3] per frame.")
        is_channels_first = frames.shape[1] == 3 and frames.shape[3] != 3  # as ALOHA sends them
        if is_channels_first:
            frames = frames.transpose(0, 2, 3, 1)
        _, height, width, _ = frames.shape
        max_long_side = min(MAX_IMAGE_SIDE, min(height, width) * MAX_ASPECT_RATIO)
        if not 0 < max(height, width) <= max_long_side:
            raise InputError(
                f"The camera {name!r} is {height} by {width}. The limits are "
                f"{MAX_IMAGE_SIDE} pixels per side, and an aspect ratio of {MAX_ASPECT_RATIO}."
            )
        return frames


def read_numbers(message: Mapping[Any, Any], key: str) -> Array:
    """Return `message[key]` as an array. It must be a numeric array, a flat list or one number."""
    if key not in message:
        raise InputError(f"The request lacks {key!r}; it has {list(message)!a:.200}.")
    value = message[key]
    if not isinstance(value, list) or all(isinstance(item, int | float) for item in value):
        array = np.asarray(value)
        if array.dtype.kind in "biuf":
            return array
    raise InputError(f"{key} must be a NumPy array of numbers.")


def require_map(value: Any, description: str) -> Mapping[Any, Any]:
    """Return `value` if it is a map. Otherwise raise an InputError that names `description`."""
    if not isinstance(value, dict):
        raise InputError(f"{description} must be a map, and not {type(value).__name__}.")
    return value


def find_instruction(message: Mapping[Any, Any]) -> str:
    """Return the first instruction under any of `INSTRUCTION_KEYS`, or "" if there is none.

    A "prompt" that is not text is an error. Other keys that are not text are skipped, because a
    "task" may be a number.
    """
    texts = [_prompt_text(message.get("prompt"))]
    for prefix in ("", "observation/"):
        for key in INSTRUCTION_KEYS:
            value = _unwrap(message.get(prefix + key))
            if isinstance(value, str):
                texts.append(_prompt_text(value))
    return next((text for text in texts if text), "")


def has_text(prompts: Any) -> bool:
    """Return whether a batch of prompts, or a single prompt, holds any text that is not blank."""
    is_batch = isinstance(prompts, list) or np.ndim(prompts) > 0
    rows = prompts if is_batch else [prompts]
    return any(isinstance(text, str) and text.strip() for text in map(_unwrap, rows))


def _unwrap(value: Any) -> Any:
    """Take a prompt out of the lists and arrays that clients wrap it in, and decode any bytes.

    The wrappers hold a history, so their last entry is the current prompt.
    """
    while isinstance(value, list) and value:
        value = value[-1]
    if isinstance(value, np.ndarray) and value.size:
        value = value.flat[-1]
    if isinstance(value, bytes):
        value = value.decode(errors="replace")
    return value


def _prompt_text(value: Any) -> str:
    """Return one prompt as a string, or "" if it is missing or blank."""
    value = _unwrap(value)
    if value is None:
        return ""
    if not isinstance(value, str) or len(value) > MAX_PROMPT_LENGTH:
        raise InputError(f"A prompt must be text of at most {MAX_PROMPT_LENGTH:,} characters.")
    return str(value) if value.strip() else ""
