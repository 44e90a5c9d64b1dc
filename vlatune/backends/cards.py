"""Model cards: a checkpoint, and what its own files do not say."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from vlatune.config import Settings, read_toml, whole
from vlatune.flow.solvers import MAX_N


class Card(Settings):
    """A TOML file in `backends/`. Whatever it leaves out comes from the checkpoint."""

    checkpoint: str  # a folder, relative to the card
    description: str = ""
    env: str | None = None
    s: Annotated[int, whole(1, 100_000)] | None = None
    N: Annotated[int, whole(1, MAX_N)] | None = None
    action_meaning: str | None = None
    rate_hz: float | None = Field(default=None, gt=0)

    @classmethod
    def read(cls, path: Path) -> Self:
        card = cls.parse(read_toml(path), path)
        folder = path.parent / Path(card.checkpoint.strip()).expanduser()
        return card.model_copy(update={"checkpoint": str(folder)})

    def spec_fields(self) -> dict[str, Any]:
        """What the card states of the policy's spec."""
        return self.model_dump(exclude={"checkpoint", "description"}, exclude_none=True)
