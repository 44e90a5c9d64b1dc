"""What a user asks of `vlatune train`."""

from typing import Annotated

from vlatune.config import CommaList, Deduplicated, StrictModel, int_range, one_of
from vlatune.models.small.heads import FAMILIES


class TrainOptions(StrictModel):
    data: str
    out: str
    family: Annotated[str, one_of("family", FAMILIES)] = "flow"
    env: str | None = None
    camera: Annotated[tuple[str, ...], CommaList, Deduplicated] | None = None
    horizon: Annotated[int, int_range(1, 1000)] = 24
    width: Annotated[int, int_range(1, 4096)] = 256
    steps: Annotated[int, int_range(1, 10_000_000)] = 20_000
    seed: Annotated[int, int_range(0, 2**32 - 1)] = 0
