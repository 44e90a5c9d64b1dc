"""The options that only some environments take."""

from typing import Annotated

from vlatune.config import PathText, StrictModel, one_of, option


class EnvOptions(StrictModel):
    """Options for `find_env`, which refuses those that the chosen environment does not take."""

    protocol: str | None = option(
        "The evaluation protocol: openpi, lerobot or groot on LIBERO; easy or hard on RoboTwin.",
        default=None,
    )
    assets: PathText | None = option(
        "LIBERO's scene assets. Default: downloaded from the hub.", "DIR", default=None
    )
    checkout: PathText | None = option("Your RoboTwin folder.", "DIR", default=None)
    python: PathText | None = option("The Python that runs RoboTwin.", "FILE", default=None)
    robot: PathText | None = option(
        "The robot file, for robot, franka and franka-reach.", "FILE", default=None
    )
    safety: Annotated[str, one_of("safety", ["on", "off"])] | None = option(
        "off runs franka-reach without the safety layer.", "on|off", default=None
    )
    sim: bool | None = option(
        "Drive franky-sim, on this machine, in place of a real Franka.", default=None
    )
