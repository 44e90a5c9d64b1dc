"""Demonstrations as a network's training examples, held in memory."""

import torch
from torch import Tensor

from vlatune.backends.trained import senses_of
from vlatune.data.demos import Demos
from vlatune.errors import InputError
from vlatune.networks.eye import SIDE
from vlatune.networks.frames import Frame
from vlatune.networks.mlp import MlpShape, Senses

MAX_FRAMES = 1_000_000  # 12 GB
MAX_SHIFT = 2  # pixels


class Examples:
    """One for each step that has the policy's cameras."""

    def __init__(self, demos: Demos, shape: MlpShape) -> None:
        self._demos, self._horizon = demos, shape.horizon
        self._steps = steps = demos.steps_seen_by(shape.cameras)
        if (count := len(steps) * len(shape.cameras)) > MAX_FRAMES:
            raise InputError(
                f"The data has {count:,} frames, over the limit of {MAX_FRAMES:,}. "
                "Choose fewer cameras with --camera."
            )
        frames = {name: demos.cameras[name](steps) for name in shape.cameras}
        prompts = demos.prompts_at(steps) if shape.prompts else ()
        self.senses = senses_of(shape, demos.state[steps], frames, prompts)

    def __len__(self) -> int:
        return len(self._steps)

    def chunks(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self._demos.chunks(self._steps[rows.numpy()], self._horizon))

    def draw(self, count: int, frame: Frame) -> tuple[Senses, Tensor]:
        """A random batch, augmented, with its chunks [count, H, A]."""
        rows = torch.randint(len(self), (count,))
        state, views, prompt = (part[rows] for part in self.senses)
        state, chunk = frame.augment(state, self.chunks(rows))
        return Senses(state, _shifted(views) if views.numel() else views, prompt), chunk


def _shifted(views: Tensor) -> Tensor:
    """The whole batch moved by a pixel or two, so that the eye cannot learn frames by heart."""
    for axis in (2, 3):
        shift = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, ())
        views = views.index_select(axis, (torch.arange(SIDE) + shift).clamp(0, SIDE - 1))
    return views
