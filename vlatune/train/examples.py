"""Demonstrations as a network's training examples, held in memory."""

import numpy as np
import torch
from torch import Tensor

from vlatune.data.demos import Demos
from vlatune.errors import InputError
from vlatune.models.small.backend import network_inputs
from vlatune.models.small.coordinates import CoordinateFrame
from vlatune.models.small.image_encoder import SIDE
from vlatune.models.small.network import MlpShape, NetworkInputs

MAX_FRAMES = 1_000_000  # 12 GB
MAX_SHIFT = 2  # pixels
FORGETTING = 0.1  # the share of examples shown as if they began an episode, with no past actions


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
        self.senses = network_inputs(shape, demos.state[steps], frames, prompts)

    def __len__(self) -> int:
        return len(self._steps)

    def sample_of_units(self, most: int, frame: CoordinateFrame) -> tuple[Tensor, Tensor]:
        """States and their chunks, to standardise by."""
        rows = torch.randperm(len(self))[:most]
        return frame.augment(self.senses.state[rows], self._window(rows, 0))

    def draw(
        self, count: int, frame: CoordinateFrame, past: int
    ) -> tuple[NetworkInputs, Tensor, Tensor]:
        """A random batch, augmented, with the `past` actions before each and its chunk."""
        rows = torch.randint(len(self), (count,))
        state, views, prompt = (part[rows] for part in self.senses)
        state, window = frame.augment(state, self._window(rows, past))
        if past:
            window[torch.rand(count) < FORGETTING, :past] = torch.nan
        senses = NetworkInputs(state, _shifted(views) if views.numel() else views, prompt)
        return senses, window[:, :past], window[:, past:]

    def _window(self, rows: Tensor, past: int) -> Tensor:
        steps = self._steps[rows.numpy()]
        parts = self._demos.past_actions(steps, past), self._demos.chunks(steps, self._horizon)
        return torch.from_numpy(np.concatenate(parts, axis=1))


def _shifted(views: Tensor) -> Tensor:
    """The whole batch moved by a pixel or two, so that the eye cannot learn frames by heart."""
    for axis in (2, 3):
        shift = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, ())
        views = views.index_select(axis, (torch.arange(SIDE) + shift).clamp(0, SIDE - 1))
    return views
