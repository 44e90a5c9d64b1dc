"""The ways in which LIBERO is evaluated. A success rate means little without one of these names."""

from collections.abc import Mapping
from dataclasses import dataclass

SUITES = {
    "spatial": "libero_spatial",
    "object": "libero_object",
    "goal": "libero_goal",
    "long": "libero_10",
    "90": "libero_90",
}
STANDARD_SUITES = ("spatial", "object", "goal", "long")  # what `all` means
STORED_STARTS = 50


@dataclass(frozen=True)
class Protocol:
    name: str
    limits: Mapping[str, int]  # steps, by suite
    first_seed: int  # of episode 0; the fixtures are placed by it, whatever the start
    stored_starts: bool  # or a random placement
    settling_steps: int
    render_size: int
    image_size: int


def _limits(*steps: int) -> dict[str, int]:
    return dict(zip(SUITES, steps, strict=True))


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("openpi", _limits(220, 280, 300, 520, 400), 7, True, 10, 256, 224),
        Protocol("lerobot", _limits(280, 280, 300, 520, 400), 1000, True, 10, 360, 360),
        Protocol("groot", _limits(720, 720, 720, 720, 720), 0, False, 0, 256, 256),
    )
}
