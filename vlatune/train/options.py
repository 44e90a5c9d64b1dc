"""What a user asks of `vlatune train`."""

from typing import Annotated

from vlatune.config import Distinct, Listed, Settings, one_of, whole
from vlatune.models.small.heads import FAMILIES


class TrainOptions(Settings):
    data: str
    out: str
    family: Annotated[str, one_of("family", FAMILIES)] = "flow"
    env: str | None = None
    camera: Annotated[tuple[str, ...], Listed, Distinct] | None = None
    horizon: Annotated[int, whole(1, 1000)] = 24
    width: Annotated[int, whole(1, 4096)] = 256
    steps: Annotated[int, whole(1, 10_000_000)] = 20_000
    seed: Annotated[int, whole(0, 2**32 - 1)] = 0
