"""LIBERO's task suites, and the evaluation protocols that published results use.

openpi, lerobot and GR00T each evaluate LIBERO differently, so a success rate is comparable only
with others under the same protocol.
"""

from collections.abc import Mapping
from dataclasses import dataclass

# LIBERO's own name for each suite that `--env libero:SUITE` takes.
SUITES = {
    "spatial": "libero_spatial",
    "object": "libero_object",
    "goal": "libero_goal",
    "long": "libero_10",
    "90": "libero_90",
}
STANDARD_SUITES = ("spatial", "object", "goal", "long")  # the suites of `libero:all`
INITIAL_STATES_PER_TASK = 50  # the number that LIBERO ships


@dataclass(frozen=True)
class LiberoProtocol:
    """The rules by which one project evaluates policies on LIBERO."""

    name: str
    limits: Mapping[str, int]  # the maximum number of steps per episode, by suite
    # The seed of episode 0. The seed places the fixtures, such as cabinets and stoves, even when
    # the episode uses a stored initial state.
    first_seed: int
    uses_stored_states: bool  # if False, the objects are placed at random
    settling_steps: int  # idle steps after a reset, in which the objects come to rest
    render_size: int  # the side, in pixels, at which images are rendered
    image_size: int  # the side, in pixels, to which they are then resized


PROTOCOLS = {
    "openpi": LiberoProtocol(
        name="openpi",
        limits={"spatial": 220, "object": 280, "goal": 300, "long": 520, "90": 400},
        first_seed=7,
        uses_stored_states=True,
        settling_steps=10,
        render_size=256,
        image_size=224,
    ),
    "lerobot": LiberoProtocol(
        name="lerobot",
        limits={"spatial": 280, "object": 280, "goal": 300, "long": 520, "90": 400},
        first_seed=1000,
        uses_stored_states=True,
        settling_steps=10,
        render_size=360,
        image_size=360,
    ),
    "groot": LiberoProtocol(
        name="groot",
        limits=dict.fromkeys(SUITES, 720),
        first_seed=0,
        uses_stored_states=False,
        settling_steps=0,
        render_size=256,
        image_size=256,
    ),
}
