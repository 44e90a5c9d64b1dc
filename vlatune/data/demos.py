"""`Demos`, the in-memory form of a set of demonstrations, whatever file format they came from.

All episodes are laid end to end, and a *step* is an index into that sequence. In shapes, T is the
total number of steps, E the number of episodes, D the state size and A the action size. B is
the number of steps asked for.
"""

import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from vlatune.arrays import Array
from vlatune.data.modality import MODALITY_FILE, Modality
from vlatune.errors import InputError
from vlatune.observation import Observation
from vlatune.spec import ModalityGroups

# Takes strictly increasing steps, and yields one camera's frame at each, as uint8 RGB
# [height, width, 3].
FrameReader = Callable[[Array], Iterator[Array]]

log = logging.getLogger("vlatune")


@dataclass(frozen=True, eq=False)
class Demos:
    """The states, actions, prompts and camera frames of recorded episodes.

    Construction validates the arrays. Frames stay on disk until they are asked for.
    """

    state: Array  # [T, D], converted to float32
    action: Array  # [T, A], converted to float32; A is 0 if only observations were recorded
    episode_ends: Array  # [E], one past each episode's last step
    rate_hz: float | None = None  # steps per second
    prompts: Sequence[str] = ("",)  # the distinct instructions
    prompt_ids: Array | None = None  # [T], indices into `prompts`; None means the first for all
    cameras: Mapping[str, FrameReader] = field(default_factory=dict)
    frame_steps: Array | None = None  # the steps that have frames; None means all of them
    unused: tuple[str, ...] = ()  # the arrays of an .npz file that none of the above came from
    modality: Modality | None = None  # the names that a GR00T data set gives to its parts

    def __post_init__(self) -> None:
        object.__setattr__(self, "state", _as_float32_rows("state", self.state))
        object.__setattr__(self, "action", _as_float32_rows("action", self.action))
        step_count = len(self.state)
        if len(self.action) != step_count:
            raise InputError(
                f"state has {step_count} steps and action {len(self.action)}, but they must have "
                "the same number."
            )
        ends = self.episode_ends.ravel()
        if not are_increasing_integers(ends, 1, step_count) or ends[-1] != step_count:
            raise InputError(
                "episode_ends must be increasing integers, each one past an episode's last step, "
                f"and end at the number of steps, {step_count}."
            )
        object.__setattr__(self, "episode_ends", ends.astype(np.int64))

    def __len__(self) -> int:
        return len(self.state)

    def arranged_for(self, groups: ModalityGroups | None) -> "Demos":
        """Return the data as a policy with these `groups` was trained to see it.

        A group is a named part of the state or the action, such as an arm.

        If the data names its groups too, the state and the action are rebuilt from the policy's
        groups, in the policy's order. The cameras also get the names in meta/modality.json.
        """
        if self.modality is None:
            return self
        named_cameras = {}
        for name, feature in self.modality.camera_features.items():
            if camera_name(feature) in self.cameras:
                named_cameras[name] = self.cameras[camera_name(feature)]
        if groups is None:
            log.info(
                "The policy names no groups, so those in %s are not used: the state and the "
                "actions keep their stored order.",
                MODALITY_FILE,
            )
            # Such a policy was trained on the features' own names, so those win in a conflict.
            return replace(self, cameras={**named_cameras, **self.cameras})
        # A name that the file points at a missing feature must not fall back on another camera.
        other_cameras = {
            name: reader
            for name, reader in self.cameras.items()
            if name not in self.modality.camera_features
        }
        return replace(
            self,
            state=self.modality.join("state", groups.state),
            action=self.modality.join("action", groups.action),
            cameras=named_cameras | other_cameras,
        )

    def steps_with_frames(self, cameras: Sequence[str]) -> Array:
        """Return the steps at which all of `cameras` have a frame."""
        for name in cameras:
            if name not in self.cameras:
                available = ", ".join(self.cameras) or "none"
                raise InputError(
                    f"The data has no camera {name!r}; it has {available}. "
                    "Name another with --camera."
                )
        if cameras and self.frame_steps is not None:
            return self.frame_steps
        return np.arange(len(self))

    def frames(self, camera: str, steps: Array) -> Iterator[Array]:
        """Yield the frame of `camera` at each of `steps`, which are sorted and may repeat."""
        unique_steps, repeats = np.unique(steps, return_counts=True)
        if not np.isin(unique_steps, self.steps_with_frames([camera])).all():
            raise InputError(
                "The policy also reads the frames of earlier steps, and the data lacks some of "
                "those. Use data with a frame at every step."
            )
        for frame, count in zip(self.cameras[camera](unique_steps), repeats, strict=True):
            yield from itertools.repeat(frame, count)

    def observations(
        self, steps: Array, cameras: Mapping[str, str], batch_sizes: Sequence[int]
    ) -> Iterator[Observation]:
        """Yield the observations at the sorted `steps`, in batches of the given sizes.

        `cameras` maps each of the policy's camera names to the data's.
        """
        frame_streams = {
            policy_name: self.frames(data_name, steps) for policy_name, data_name in cameras.items()
        }
        for batch_steps in np.split(steps, np.cumsum(batch_sizes)[:-1]):
            images = {}
            for name, stream in frame_streams.items():
                frames = list(itertools.islice(stream, len(batch_steps)))
                if len({frame.shape for frame in frames}) > 1:
                    raise InputError(
                        f"The data's frames for the camera {cameras[name]!r} differ in size. "
                        "Resize them to one size."
                    )
                images[name] = np.stack(frames)
            yield Observation(self.state[batch_steps], images, self.prompts_at(batch_steps))

    def prompts_at(self, steps: Array) -> list[str]:
        """Return the instruction at each of `steps`."""
        ids = np.zeros_like(steps) if self.prompt_ids is None else self.prompt_ids[steps]
        return [self.prompts[prompt_id] for prompt_id in ids]

    def episodes_at(self, steps: Array) -> Array:
        """Return the index of the episode that each of `steps` belongs to."""
        return np.searchsorted(self.episode_ends, steps, side="right")

    def steps_left(self, steps: Array) -> Array:
        """Return how many steps remain in the episode at each of `steps`, counting that step."""
        return self.episode_ends[self.episodes_at(steps)] - steps

    def earlier(self, steps: Array, lag: int) -> Array:
        """Return the step `lag` before each of `steps`, or its episode's first if that is later."""
        episode_starts = np.append(0, self.episode_ends)
        return np.maximum(steps - lag, episode_starts[self.episodes_at(steps)])

    def past_actions(self, steps: Array, count: int) -> Array:
        """Return the `count` actions before each of `steps`, oldest first, as [B, count, A].

        Actions from before the episode began are NaN.
        """
        past_steps = steps[:, None] - np.arange(count, 0, -1)
        is_in_episode = past_steps >= self.earlier(steps, count)[:, None]
        actions = self.action[np.maximum(past_steps, 0)]
        return np.where(is_in_episode[..., None], actions, np.float32("nan"))

    def chunks(self, steps: Array, horizon: int) -> Array:
        """Return the actions that start at each of `steps`, as [B, horizon, A].

        A chunk that runs past its episode's end is padded with the episode's last action.
        """
        offsets = np.minimum(np.arange(horizon), self.steps_left(steps)[:, None] - 1)
        return self.action[steps[:, None] + offsets]

    def anchored_dimensions(self) -> tuple[int, ...]:
        """Return the action dimensions that track the state dimension of the same index.

        Position targets do this. A dimension counts if subtracting the state cuts its standard
        deviation by more than half.
        """
        shared_size = min(self.state.shape[1], self.action.shape[1])
        action = self.action[:, :shared_size].astype(np.float64)
        offset = action - self.state[:, :shared_size]
        tracks_state = offset.std(axis=0) < action.std(axis=0) / 2
        return tuple(np.flatnonzero(tracks_state).tolist())

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the states, actions and episode ends. It leaves out frames and prompts."""
        digest = hashlib.sha256()
        for values in (self.state, self.action, self.episode_ends):
            digest.update(values.data)
        return digest.hexdigest()


def concatenate_demos(parts: Sequence[Demos]) -> Demos:
    """Join several sets of demonstrations, which have the same sizes and cameras, in order."""
    offsets = np.cumsum([0] + [len(part) for part in parts[:-1]])  # each part's first step

    def read_frames(camera: str, steps: Array) -> Iterator[Array]:
        steps_by_part = np.split(steps, steps.searchsorted(offsets[1:]))
        for part, offset, part_steps in zip(parts, offsets, steps_by_part, strict=True):
            if len(part_steps):
                yield from part.cameras[camera](part_steps - offset)

    episode_ends = []
    frame_steps = []
    step_prompts = []
    for part, offset in zip(parts, offsets, strict=True):
        episode_ends.append(part.episode_ends + offset)
        frame_steps.append(part.steps_with_frames(list(part.cameras)) + offset)
        step_prompts += part.prompts_at(np.arange(len(part)))
    id_by_prompt = {prompt: index for index, prompt in enumerate(dict.fromkeys(step_prompts))}
    return Demos(
        state=np.concatenate([part.state for part in parts]),
        action=np.concatenate([part.action for part in parts]),
        episode_ends=np.concatenate(episode_ends),
        prompts=list(id_by_prompt),
        prompt_ids=np.array([id_by_prompt[prompt] for prompt in step_prompts]),
        cameras={name: functools.partial(read_frames, name) for name in parts[0].cameras},
        frame_steps=np.concatenate(frame_steps),
        unused=tuple(dict.fromkeys(name for part in parts for name in part.unused)),
    )


def camera_name(feature: str) -> str:
    """Return the name of the camera whose frames are in this feature of a LeRobot data set."""
    return feature.removeprefix("observation.images.").removeprefix("observation.")


def are_increasing_integers(values: Array, low: int, high: int) -> bool:
    """Return whether `values` is a non-empty, strictly increasing run of integers in [low, high].

    Floats with integer values count as integers.
    """
    if values.dtype.kind not in "fiu" or not values.size or (values != np.floor(values)).any():
        return False
    is_increasing = (values[1:] > values[:-1]).all()
    return bool(is_increasing and low <= values[0] and values[-1] <= high)


def _as_float32_rows(name: str, values: Array) -> Array:
    """Check that `values`, [T] or [T, size], are finite numbers. Return float32 [T, size]."""
    if values.dtype.kind not in "fiub" or values.ndim not in (1, 2) or not len(values):
        raise InputError(
            f"{name} must be real numbers of shape [steps, size], "
            f"not {values.dtype} {list(values.shape)}."
        )
    if values.ndim == 1:
        values = values[:, None]
    with np.errstate(over="ignore"):  # a value too large for float32 is reported below
        values = np.ascontiguousarray(values, np.float32)
    is_finite = np.isfinite(values).all(axis=1)
    if not is_finite.all():
        raise InputError(
            f"{name} is NaN or infinite at step {is_finite.argmin()}. Remove that step."
        )
    return values
