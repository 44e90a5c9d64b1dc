"""Made-up observations, for warming up, timing and exporting a policy without an environment.

B is the number of observations, and K the number of chunks to sample for each.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from vlatune.arrays import Array
from vlatune.observation import Observation
from vlatune.spec import PolicySpec

PLACEHOLDER_PROMPT = "wait"
# Prompts are padded to whole buckets of tokens, and these two fall into different buckets.
SHORT_PROMPT = "wait"
LONG_PROMPT = "pick up the black bowl between the plate and the ramekin and place it on the plate"
DEFAULT_STATE_DIM = 5  # Push-T's, since a policy that names no environment runs there
TRIAL_FRAME_SIZES = ((256, 256), (352, 256), (256, 448))  # (height, width)


def example_observation(spec: PolicySpec, prompt: str, size: tuple[int, int]) -> Observation:
    """Return one observation with a zero state and a test pattern on every camera.

    The pattern is redder to the right and greener below, with grid lines to show any crop.
    """
    height, width = _accepted_size(spec, size)
    y, x = np.indices((height, width))
    grid_lines = (x % 80 < 4) | (y % 80 < 4)
    frame = (255 * np.stack([x / width, y / height, grid_lines], axis=2)).astype(np.uint8)
    state = np.zeros((1, spec.state_dim or DEFAULT_STATE_DIM))
    if spec.reads_language and not prompt:
        prompt = PLACEHOLDER_PROMPT
    return Observation(state, dict.fromkeys(spec.cameras, frame[None]), [prompt])


def random_inputs(
    spec: PolicySpec, prompts: Sequence[str], sizes: Sequence[tuple[int, int]]
) -> Iterator[tuple[Observation, Array]]:
    """Yield an observation and noise [B, K, *noise_shape] for each (B, K) in `sizes`.

    Successive observations differ in their prompt and in their frame size.
    """
    generator = np.random.default_rng(0)
    # All rows share one state, because a state that is written into the prompt changes its length.
    state = generator.normal(0, 0.3, (1, spec.state_dim or 0))
    for index, (batch_size, K) in enumerate(sizes):
        height, width = _accepted_size(spec, TRIAL_FRAME_SIZES[index % len(TRIAL_FRAME_SIZES)])
        images = {
            camera: generator.integers(256, size=(batch_size, height, width, 3), dtype=np.uint8)
            for camera in spec.cameras
        }
        prompt = prompts[index % len(prompts)]
        obs = Observation(state.repeat(batch_size, axis=0), images, [prompt] * batch_size)
        yield obs, generator.standard_normal((batch_size, K, *spec.noise_shape), np.float32)


def _accepted_size(spec: PolicySpec, size: tuple[int, int]) -> tuple[int, int]:
    """Return a frame's (height, width), cut to a square if the policy takes no other."""
    return (min(size), min(size)) if spec.needs_square_frames else size
