"""Demonstrations: what a robot saw and did, step by step, in episodes."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array, Observation

Camera = Callable[[Array], Iterator[Array]]  # rising steps -> each one's frame, uint8 [H, W, 3]


@dataclass(frozen=True, eq=False)
class Demos:
    """Frames stay on disk until they are asked for."""

    state: Array  # [T, D], held as float32
    action: Array  # [T, A], likewise; A is 0 where only observations were recorded
    episode_ends: Array  # [E], one past each episode's last step
    rate_hz: float | None = None
    prompts: Sequence[str] = ("",)
    prompt_ids: Array | None = None  # [T], into `prompts`
    cameras: Mapping[str, Camera] = field(default_factory=dict)
    frame_steps: Array | None = None  # where only some steps have frames

    def __post_init__(self) -> None:
        for name in ("state", "action"):
            values = getattr(self, name)
            if values.dtype.kind not in "fiub" or values.ndim not in (1, 2) or not len(values):
                raise InputError(
                    f"{name} must be real numbers of shape [steps, size], "
                    f"not {values.dtype} {list(values.shape)}."
                )
            with np.errstate(over="ignore"):
                values = np.ascontiguousarray(values[:, None] if values.ndim == 1 else values, "f4")
            if not (sound := np.isfinite(values).all(axis=1)).all():
                raise InputError(f"{name} is NaN or infinite at step {sound.argmin()}. Remove it.")
            object.__setattr__(self, name, values)
        steps, ends = len(self.state), self.episode_ends.ravel()
        if len(self.action) != steps:
            raise InputError(
                f"state has {steps} steps and action {len(self.action)}; they must agree."
            )
        if not rises(ends, 1, steps) or ends[-1] != steps:
            raise InputError(
                "episode_ends must be whole numbers that rise, each one past an episode's last "
                f"step, and end at the number of steps, {steps}."
            )
        object.__setattr__(self, "episode_ends", ends.astype(np.int64))

    def __len__(self) -> int:
        return len(self.state)

    def steps_seen_by(self, cameras: Sequence[str]) -> Array:
        """The steps at which `cameras` all have a frame."""
        for name in cameras:
            if name not in self.cameras:
                raise InputError(
                    f"The data has no camera {name!r}; it has {', '.join(self.cameras) or 'none'}. "
                    "Name another with --camera."
                )
        return (
            self.frame_steps if cameras and self.frame_steps is not None else np.arange(len(self))
        )

    def frames(self, camera: str, rows: Array) -> Iterator[Array]:
        """At `rows`, which may repeat but never fall."""
        steps, repeats = np.unique(rows, return_counts=True)
        if not np.isin(steps, self.steps_seen_by([camera])).all():
            raise InputError("The policy looks at earlier frames too, and the data skips some.")
        for frame, count in zip(self.cameras[camera](steps), repeats, strict=True):
            yield from [frame] * count

    def observations(
        self, rows: Array, cameras: Mapping[str, str], batches: Sequence[int]
    ) -> Iterator[Observation]:
        """At `rows`, in batches of those sizes. `cameras` maps the policy's names to the data's."""
        films = {ours: self.frames(name, rows) for ours, name in cameras.items()}
        for part in np.split(rows, np.cumsum(batches)[:-1]):
            frames = {name: list(itertools.islice(film, len(part))) for name, film in films.items()}
            if any(len({frame.shape for frame in some}) > 1 for some in frames.values()):
                raise InputError("A camera's frames differ in size within the data.")
            images = {name: np.stack(some) for name, some in frames.items()}
            yield Observation(self.state[part], images, self.prompts_at(part))

    def prompts_at(self, rows: Array) -> list[str]:
        ids = np.zeros_like(rows) if self.prompt_ids is None else self.prompt_ids[rows]
        return [self.prompts[number] for number in ids]

    def steps_left(self, rows: Array) -> Array:
        """In each row's episode, counting that row."""
        return self.episode_ends[np.searchsorted(self.episode_ends, rows, side="right")] - rows

    def earlier(self, rows: Array, steps: int) -> Array:
        """Each row less `steps`, but never before its episode's first."""
        firsts = np.append(0, self.episode_ends)[
            np.searchsorted(self.episode_ends, rows, side="right")
        ]
        return np.maximum(rows - steps, firsts)

    def past_actions(self, rows: Array, count: int) -> Array:
        """[B, count, A] before each of `rows`, oldest first; NaN before its episode."""
        wanted = rows[:, None] - np.arange(count, 0, -1)
        is_known = wanted >= self.earlier(rows, count)[:, None]
        return np.where(is_known[..., None], self.action[np.maximum(wanted, 0)], np.float32("nan"))

    def chunks(self, rows: Array, horizon: int) -> Array:
        """The actions [B, H, A] from each of `rows` on. At an episode's end, the last repeats."""
        ahead = np.minimum(np.arange(horizon), self.steps_left(rows)[:, None] - 1)
        return self.action[rows[:, None] + ahead]

    def anchored_dimensions(self) -> tuple[int, ...]:
        """Action dimensions that follow the state's of the same index, as position targets do."""
        shared = min(self.state.shape[1], self.action.shape[1])
        action = self.action[:, :shared].astype(np.float64)
        offset = action - self.state[:, :shared]
        return tuple(np.flatnonzero(offset.std(axis=0) < action.std(axis=0) / 2).tolist())

    @functools.cached_property
    def sha256(self) -> str:
        """Of the states, actions and episodes."""
        digest = hashlib.sha256()
        for values in (self.state, self.action, self.episode_ends):
            digest.update(values.data)
        return digest.hexdigest()


def joined(parts: Sequence[Demos]) -> Demos:
    """One after another."""
    if len({(p.state.shape[1], p.action.shape[1], *sorted(p.cameras)) for p in parts}) > 1:
        raise InputError("its files differ in their cameras, or in the size of a state or action.")
    firsts = np.cumsum([0, *map(len, parts)])
    placed = list(zip(parts, firsts[:-1], strict=True))

    def frames(name: str, steps: Array) -> Iterator[Array]:
        for (part, first), own in zip(
            placed, np.split(steps, steps.searchsorted(firsts[1:-1])), strict=True
        ):
            yield from part.cameras[name](own - first) if len(own) else ()

    texts = [text for part in parts for text in part.prompts_at(np.arange(len(part)))]
    numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return Demos(
        np.concatenate([part.state for part in parts]),
        np.concatenate([part.action for part in parts]),
        np.concatenate([part.episode_ends + first for part, first in placed]),
        prompts=list(numbers),
        prompt_ids=np.array([numbers[text] for text in texts]),
        cameras={name: functools.partial(frames, name) for name in parts[0].cameras},
        frame_steps=np.concatenate(
            [p.steps_seen_by(list(p.cameras)) + first for p, first in placed]
        ),
    )


def rises(steps: Array, low: int, high: int) -> bool:
    """Whether `steps` are whole numbers that rise, from `low` at least to `high` at most."""
    if steps.dtype.kind not in "fiu" or not steps.size or (steps != np.floor(steps)).any():
        return False
    return bool(low <= steps[0] and steps[-1] <= high and (steps[1:] > steps[:-1]).all())
