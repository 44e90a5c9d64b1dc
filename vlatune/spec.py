"""`Observation`, which is a policy's input, and `PolicySpec`, which describes a policy.

Shapes use these letters throughout vlatune: B is the batch size, D the size of the state, A the
size of one action, H the number of actions in a chunk, and K the number of chunks sampled for
one observation.
"""

import dataclasses
import itertools
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from vlatune.actions import ActionSpace
from vlatune.errors import InputError

Array: TypeAlias = NDArray[Any]

# The keys under which clients and environments give the instruction. The first with text is used.
INSTRUCTION_KEYS = ("prompt", "task_description", "language_instruction", "instruction", "task")

_SAME_CAMERAS = {
    "image2": "wrist_image",  # lerobot's name and LIBERO's
    "cam_high": "head_camera",  # ALOHA's names and RoboTwin's
    "cam_left_wrist": "left_camera",
    "cam_right_wrist": "right_camera",
}
# Each camera name's alias, in both directions.
CAMERA_ALIASES = _SAME_CAMERAS | {alias: name for name, alias in _SAME_CAMERAS.items()}


def strip_prefix(message: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """Return the entries whose keys start with `prefix`, with the prefix removed."""
    return {
        key.removeprefix(prefix): value
        for key, value in message.items()
        if isinstance(key, str) and key.startswith(prefix)
    }


def resolve_camera_alias(name: str, offered: Container[str]) -> str:
    """Return the camera's alias if only the alias is in `offered`. Otherwise return `name`."""
    alias = CAMERA_ALIASES.get(name, name)
    if name not in offered and alias in offered:
        return alias
    return name


def recorded_past_camera(camera: str, lag: int) -> str:
    """Return the name under which a server's recording keeps the frames from `lag` steps before."""
    return f"{camera}@-{lag}"


def as_float32(values: Any) -> Array:
    """Return a float32 copy. A value that is too large becomes infinity, with no warning."""
    with np.errstate(over="ignore"):
        return np.array(values, np.float32)


@dataclass(frozen=True, eq=False)
class Observation:
    """A batch of B observations, in NumPy.

    The last two fields matter only to a policy with a memory. The scheduler fills them in. If they
    are left out, the policy acts as if the episode has just begun.

    Attributes:
        state: The robot's state [B, D], in the robot's units. Any real dtype is accepted and
            converted to float32.
        images: The frames of each camera, by its name. Each is uint8 [B, height, width, 3], RGB
            and upright.
        prompt: B instructions, or None if there are none.
        past: The `spec.history` earlier observations, oldest first. They are those of the previous
            control steps, unless `spec.history_lags` names other steps. Each has the same shapes
            and cameras as this one. An episode's first observation stands in for any before it.
        past_actions: The previous actions [B, spec.past_actions, A], oldest first. Steps before
            the start of the episode are NaN.
    """

    state: Array
    images: Mapping[str, Array] = field(default_factory=dict)
    prompt: Sequence[str] | None = None
    past: Sequence["Observation"] = ()
    past_actions: Array | None = None

    def __post_init__(self) -> None:
        state = _checked_state(self.state)
        batch_size = len(state)
        object.__setattr__(self, "state", state)
        object.__setattr__(self, "images", _checked_images(self.images or {}, batch_size))
        if self.prompt is not None:
            object.__setattr__(self, "prompt", _checked_prompts(self.prompt, batch_size))
        for earlier in self.past:
            if earlier.state.shape != state.shape or _image_shapes(earlier) != _image_shapes(self):
                raise InputError(
                    "Each observation in `past` must have the same shapes and cameras as the "
                    "current one."
                )
        if self.past_actions is not None:
            past_actions = _checked_past_actions(self.past_actions, batch_size)
            object.__setattr__(self, "past_actions", past_actions)

    def __len__(self) -> int:
        return len(self.state)

    @property
    def lacks_instruction(self) -> bool:
        """Whether any row has no prompt, or a blank one."""
        return self.prompt is None or not all(text.strip() for text in self.prompt)

    def shapes(self) -> tuple[Any, ...]:
        """Return a hashable key that is equal for batches that `join` can concatenate."""
        state_dim = self.state.shape[1]
        image_shapes = sorted((name, frames.shape[1:]) for name, frames in self.images.items())
        actions_shape = None if self.past_actions is None else self.past_actions.shape[1:]
        return state_dim, self.prompt is None, len(self.past), actions_shape, *image_shapes

    def take(self, rows: Array) -> Self:
        """Return the observations at the indices `rows`, which may repeat."""
        return type(self)(
            state=self.state[rows],
            images={name: frames[rows] for name, frames in self.images.items()},
            prompt=None if self.prompt is None else [self.prompt[row] for row in rows],
            past=[earlier.take(rows) for earlier in self.past],
            past_actions=None if self.past_actions is None else self.past_actions[rows],
        )

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Concatenate batches that have equal `shapes()` into one batch."""
        first = parts[0]
        images = {
            name: np.concatenate([part.images[name] for part in parts]) for name in first.images
        }
        prompt = None
        if first.prompt is not None:
            prompt = [text for part in parts for text in part.prompt or ()]
        past_by_step = zip(*(part.past for part in parts), strict=True)
        past_actions = [part.past_actions for part in parts if part.past_actions is not None]
        return cls(
            state=np.concatenate([part.state for part in parts]),
            images=images,
            prompt=prompt,
            past=[cls.join(same_step) for same_step in past_by_step],
            past_actions=np.concatenate(past_actions) if past_actions else None,
        )

    def arrays(self) -> dict[str, Array]:
        """Flatten this batch into named arrays, as for an `.npz` file. `from_arrays` reads them."""
        arrays = {"state": self.state}
        if self.past_actions is not None:
            arrays["past_actions"] = self.past_actions
        if self.prompt is not None:
            arrays["prompt"] = np.array(self.prompt)
        for name, frames in self.images.items():
            arrays[f"images/{name}"] = frames
        for index, earlier in enumerate(self.past):
            for name, values in earlier.arrays().items():
                arrays[f"{index}/{name}"] = values
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        """Rebuild a batch from the result of `arrays()`."""
        past = []
        for index in itertools.count():
            earlier = strip_prefix(arrays, f"{index}/")
            if not earlier:
                break
            past.append(cls.from_arrays(earlier))
        return cls(
            state=arrays["state"],
            images=strip_prefix(arrays, "images/"),
            prompt=arrays["prompt"].tolist() if "prompt" in arrays else None,
            past=past,
            past_actions=arrays.get("past_actions"),
        )


def _checked_state(values: Any) -> Array:
    """Return the state as a finite float32 array [B, D]."""
    state = np.asarray(values)
    if state.dtype.kind not in "fiub" or state.ndim != 2 or not len(state):
        raise InputError(
            f"state must be real numbers of shape [B, D], not {state.dtype} "
            f"{list(state.shape)}. For one observation, pass state[None]."
        )
    state = as_float32(state)
    if not np.isfinite(state).all():
        raise InputError("state holds NaN or infinity. Check the sensor or the simulator.")
    return state


def _checked_images(images: Mapping[str, Any], batch_size: int) -> dict[str, Array]:
    """Return each camera's frames as a uint8 array [B, height, width, 3]."""
    arrays = {name: np.asarray(frames) for name, frames in images.items()}
    for name, frames in arrays.items():
        is_rgb_batch = frames.ndim == 4 and len(frames) == batch_size and frames.shape[3] == 3
        if frames.dtype != np.uint8 or not is_rgb_batch:
            raise InputError(
                f"Camera {name!r} must be uint8 RGB of shape [{batch_size}, H, W, 3], "
                f"not {frames.dtype} {list(frames.shape)}."
            )
    return arrays


def _checked_prompts(prompt: Any, batch_size: int) -> list[str]:
    """Return the prompts as a list of plain strings, given a list, a tuple or a NumPy array."""
    texts = prompt.tolist() if isinstance(prompt, np.ndarray) else prompt
    if (
        isinstance(texts, str)
        or not isinstance(texts, Collection)
        or len(texts) != batch_size
        or not all(isinstance(text, str) for text in texts)
    ):
        raise InputError(f"prompt must be a list of {batch_size} strings, one per observation.")
    return list(map(str, texts))


def _checked_past_actions(values: Any, batch_size: int) -> Array:
    """Return the past actions as float32 [B, steps, A]. NaN is allowed, and infinity is not."""
    actions = as_float32(values)
    if actions.ndim != 3 or len(actions) != batch_size or np.isinf(actions).any():
        raise InputError(
            f"past_actions must have the shape [{batch_size}, steps, A], and hold no infinity."
        )
    return actions


def _image_shapes(obs: Observation) -> dict[str, tuple[int, ...]]:
    return {name: frames.shape for name, frames in obs.images.items()}


class ModalityGroups(NamedTuple):
    """The named parts into which GR00T's protocol splits the state and the action."""

    state: Mapping[str, int]  # each part's size, in order
    action: Mapping[str, int]
    # The protocol sends this gripper as 1 (open) or 0 (closed), where LIBERO uses -1 and +1.
    has_libero_gripper: bool = False


def require_int_field(spec: object, name: str, minimum: int) -> None:
    """Raise an InputError unless the field `name` of `spec` is an integer, `minimum` or more."""
    value = getattr(spec, name)
    if not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(
            f"{type(spec).__name__}'s {name} must be a whole number from {minimum}, not {value!r}."
        )


def require_name_tuple(spec: object, name: str) -> None:
    """Check that the field `name` of a frozen `spec` holds strings, and convert it to a tuple.

    A bare string is refused, because `("image")` without its comma would be read as five names.
    """
    value = getattr(spec, name)
    if isinstance(value, str) or not all(isinstance(item, str) for item in value):
        raise InputError(
            f"{type(spec).__name__}'s {name} must be a tuple of names, as in ('one',), "
            f"not {value!r}."
        )
    object.__setattr__(spec, name, tuple(value))


def _checked_lags(lags: Any, history: int) -> tuple[int, ...]:
    """Return `history_lags` as a tuple. It must be empty, or hold `history` decreasing lags."""
    is_valid = (
        isinstance(lags, Sequence)
        and len(lags) in (0, history)
        and all(isinstance(lag, Integral) for lag in lags)
        and all(older > newer for older, newer in itertools.pairwise([*lags, 0]))
    )
    if not is_valid:
        raise InputError(
            f"PolicySpec's history_lags must hold one whole number above 0 for each of its "
            f"history={history} observations, the largest first, and not {lags!r}."
        )
    return tuple(map(int, lags))


@dataclass(frozen=True)
class PolicySpec:
    """A policy's shapes, its default knobs and the meaning of its actions.

    Only the first four fields are always required. A real robot also requires the state's size
    and the meaning and rate of the actions.

    Attributes:
        horizon: H, the number of actions in a chunk.
        action_dim: A, the size of one action.
        s: The default number of actions to execute from each chunk, at most H.
        N: The default number of solver steps per chunk.
        cameras: The names of the cameras that the policy reads. Only these are rendered.
        env: The environment to run in when no `--env` is given.
        protocol: The evaluation rules to use in that benchmark when no `--protocol` is given.
        state_dim: D, the size of the state.
        action_meaning: The actions in words, such as "7 joint positions, then gripper". If the
            environment states a meaning too, the two must agree.
        rate_hz: Actions per second. If the environment states a rate too, the two must agree.
        action_kind: "position" if an action is a target, or "delta" if it is a change or a
            velocity. This decides how the robot holds still while it waits for a chunk.
        gripper: The indices of the action dimensions that drive a gripper. They keep their last
            value while the robot holds still, and are never blended between chunks. The built-in
            candidate selectors, the smoothness metrics and `spread` ignore them. A phase's
            `gripper_within` rule watches them.
        latent_shape: The shape on which the flow runs, if the model pads a chunk beyond (H, A).
        large: Whether the policy is too costly to run in padded batches, or to run once on each
            CPU core.
        history: The number of earlier observations that the policy reads in `Observation.past`.
        past_actions: The number of earlier actions that it reads in `Observation.past_actions`.
        groups: The named parts of the state and the action, for GR00T's protocol.
        fixed: The knobs that the policy does not have, each with the reason to show a user who
            sets it. For example, a regression policy has no "N".
        reads_language: Whether the policy needs an instruction. If so, it never runs without one.
        history_lags: How many control steps ago each of the `history` observations was made,
            oldest first, as in (30, 15). By default they are the steps just before the present.
        action_statistics: The "low" and "high", or the "mean" and "std", of each action number in
            the training data, in the robot's units. A number that depends on the state has None.
            A policy whose gripper cannot be in the environment's convention is refused.
        needs_square_frames: Whether the policy refuses other frames. If so, the made-up frames on
            which it is timed are square too.
    """

    horizon: int
    action_dim: int
    s: int
    N: int
    cameras: tuple[str, ...] = ()
    env: str | None = None
    protocol: str | None = None
    state_dim: int | None = None
    action_meaning: str | None = None
    rate_hz: float | None = None
    action_kind: str | None = None
    gripper: tuple[int, ...] = ()
    latent_shape: tuple[int, int] | None = None
    large: bool = False
    history: int = 0
    past_actions: int = 0
    groups: ModalityGroups | None = field(default=None, hash=False)
    fixed: Mapping[str, str] = field(default_factory=dict, hash=False)
    reads_language: bool = False
    history_lags: tuple[int, ...] = ()
    action_statistics: Mapping[str, Sequence[float | None]] = field(
        default_factory=dict, compare=False, repr=False
    )
    needs_square_frames: bool = False

    def __post_init__(self) -> None:
        for name in ("horizon", "action_dim", "s", "N"):
            require_int_field(self, name, 1)
        if self.s > self.horizon:
            raise InputError(f"PolicySpec's s={self.s} is over its horizon of {self.horizon}.")
        require_name_tuple(self, "cameras")
        # Building the ActionSpace validates its fields, and turns `gripper` into a tuple.
        object.__setattr__(self, "gripper", self.actions.gripper)
        object.__setattr__(self, "history_lags", _checked_lags(self.history_lags, self.history))
        has_known_names = set(self.action_statistics) in (set(), {"low", "high"}, {"mean", "std"})
        sizes = {len(values) for values in self.action_statistics.values()}
        if not has_known_names or not sizes <= {self.action_dim}:
            raise InputError(
                "PolicySpec's action_statistics must have 'low' and 'high', or 'mean' and 'std', "
                f"with {self.action_dim} numbers each."
            )

    @property
    def lags(self) -> tuple[int, ...]:
        """How many control steps ago each observation in `Observation.past` was made."""
        return self.history_lags or tuple(range(self.history, 0, -1))

    @property
    def reads_past_states(self) -> bool:
        """Whether it may read the states in `Observation.past`. A GR00T reads only the frames."""
        return self.history > 0 and self.groups is None

    @cached_property
    def actions(self) -> ActionSpace:
        """The size, meaning and rate of this policy's actions."""
        return ActionSpace.of(self)

    def with_actions(self, actions: ActionSpace) -> Self:
        """Return a copy of this spec with another action space."""
        return dataclasses.replace(self, **actions.as_dict())

    def require_instruction(self, obs: Observation, cause: str) -> None:
        """Raise an InputError if the policy reads language and `obs` has no instruction.

        `cause` ends the message. It should say who gave no instruction, and how to give one.
        """
        if self.reads_language and obs.lacks_instruction:
            raise InputError(f"The policy needs an instruction, and {cause}")

    @property
    def noise_shape(self) -> tuple[int, int]:
        """The shape of the noise from which one chunk is sampled."""
        return self.latent_shape or (self.horizon, self.action_dim)
