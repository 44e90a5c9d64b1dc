"""Turns demonstrations into training examples, and draws augmented batches of them.

A step is one recorded instant of a demonstration, and a chunk is the H actions that start at it.
Shapes: B examples, D numbers per state, and A numbers per action.
"""

import numpy as np
import torch
from torch import Tensor

from vlatune.data.demos import Demos
from vlatune.errors import InputError
from vlatune.models.small.backend import network_inputs
from vlatune.models.small.coordinates import CoordinateFrame
from vlatune.models.small.network import MlpShape, NetworkInputs

MAX_FRAMES = 1_000_000  # this many resized images take 12 GB of memory
MAX_SHIFT_PIXELS = 2
# The fraction of examples whose past actions are hidden, as they are at the start of an episode.
PAST_ACTION_DROPOUT = 0.1


class Examples:
    """The training set, held in memory: one example per step at which every camera has an image.

    An example is an observation and the chunk of actions that follows it. All random draws use
    torch's global generator.
    """

    def __init__(self, demos: Demos, shape: MlpShape) -> None:
        self._demos = demos
        self._horizon = shape.horizon
        self._steps = demos.steps_with_frames(shape.cameras)
        frame_count = len(self._steps) * len(shape.cameras)
        if frame_count > MAX_FRAMES:
            raise InputError(
                f"The data has {frame_count:,} frames, over the limit of {MAX_FRAMES:,}. "
                "Choose fewer cameras with --camera."
            )
        frames = {name: demos.cameras[name](self._steps) for name in shape.cameras}
        prompts = demos.prompts_at(self._steps) if shape.prompts else ()
        self._inputs = network_inputs(shape, demos.state[self._steps], frames, prompts)

    def __len__(self) -> int:
        return len(self._steps)

    def sample_for_normalization(
        self, max_count: int, coordinates: CoordinateFrame
    ) -> tuple[Tensor, Tensor]:
        """Return the states [B, D] and chunks [B, H, A] of up to `max_count` random examples."""
        rows = torch.randperm(len(self))[:max_count]
        chunks = self._action_window(rows, past_count=0)
        return coordinates.augment(self._inputs.state[rows], chunks)

    def sample_batch(
        self, batch_size: int, coordinates: CoordinateFrame, past_count: int
    ) -> tuple[NetworkInputs, Tensor, Tensor]:
        """Draw a random batch, with replacement, and augment it.

        Returns the observations, the actions before them [B, past_count, A] and the chunks after
        them [B, H, A]. Actions are in the robot's units, and NaN where unknown or hidden.
        """
        rows = torch.randint(len(self), (batch_size,))
        window = self._action_window(rows, past_count)
        state, window = coordinates.augment(self._inputs.state[rows], window)
        if past_count:
            hides_past = torch.rand(batch_size) < PAST_ACTION_DROPOUT
            window[hides_past, :past_count] = torch.nan
        views = self._inputs.views[rows]
        if views.numel():
            views = _shift_randomly(views)
        inputs = NetworkInputs(state, views, self._inputs.prompt[rows])
        return inputs, window[:, :past_count], window[:, past_count:]

    def _action_window(self, rows: Tensor, past_count: int) -> Tensor:
        """Return each example's past actions followed by its chunk, as [B, past_count + H, A]."""
        steps = self._steps[rows.numpy()]
        past = self._demos.past_actions(steps, past_count)
        chunks = self._demos.chunks(steps, self._horizon)
        return torch.from_numpy(np.concatenate([past, chunks], axis=1))


def _shift_randomly(views: Tensor) -> Tensor:
    """Shift all images [B, cameras, height, width, 3] by one random offset, repeating the edges.

    This keeps the image encoders from memorizing individual frames.
    """
    for axis in (2, 3):
        size = views.shape[axis]
        shift = torch.randint(-MAX_SHIFT_PIXELS, MAX_SHIFT_PIXELS + 1, ())
        source_pixels = (torch.arange(size) + shift).clamp(0, size - 1)
        views = views.index_select(axis, source_pixels)
    return views
