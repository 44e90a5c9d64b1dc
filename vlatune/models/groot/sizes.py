"""The sizes that GR00T's network, its vision tower and its processor all use."""

from typing import NamedTuple


class GrootSizes(NamedTuple):
    """What the processor must know about the network."""

    horizon: int  # of the noise; fewer rows may be valid actions
    action_dim: int  # of the noise, which is padded beyond the robot's actions
    vocabulary_size: int
    patch: int  # the side of an image patch, in pixels
    merge: int  # the side of an image token, in patches
    vision_heads: int
    image_token: int  # the id of the token that stands for a part of an image
    time_buckets: int
