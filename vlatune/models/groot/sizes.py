"""The sizes that GR00T's network, its vision tower and its processor all use."""

from typing import NamedTuple


class GrootSizes(NamedTuple):
    """The sizes that the processor needs, taken from the loaded network and stored in an export.

    These are not `GrootShape`, which is read from the config files in order to build the network.
    """

    horizon: int  # the padded chunk's length; the robot may use only the first few
    action_dim: int  # of the noise, which is padded beyond the robot's actions
    vocabulary_size: int
    patch: int  # the side of an image patch, in pixels
    merge: int  # the side of an image token, in patches
    vision_heads: int
    image_token: int  # the id of the token that stands for a part of an image
    time_buckets: int  # the number of levels to which the flow time is rounded down
