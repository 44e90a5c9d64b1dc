"""The observations that parity tests and benchmarks give to every engine."""

import numpy as np

PROMPTS = [
    "pick up the black bowl between the plate and the ramekin and place it on the plate",
    "Open the top_drawer!",
    "put both the alphabet soup and the tomato sauce in the basket, then turn on the stove",
]


def observation(cameras, state_dim=8, size=(256, 256), rows=3):
    """The fields of a batch with smooth but detailed images, and prompts of unequal length."""
    generator = np.random.default_rng(0)
    y, x = np.indices(size)[..., None]

    def frames():
        waves = np.sin(x * generator.uniform(0, 0.1, (rows, 1, 1, 3)) + y * 0.03)
        return np.uint8(128 + 80 * waves + generator.uniform(-45, 45, (rows, *size, 3)))

    return {
        "state": np.float32(generator.normal(0, 0.6, (rows, state_dim))),
        "images": {name: frames() for name in cameras},
        "prompt": [PROMPTS[row % len(PROMPTS)] for row in range(rows)],
    }
