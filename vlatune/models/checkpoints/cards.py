"""Model cards: a checkpoint, and what its own files do not say. docs/models.md lists the keys."""

from pathlib import Path
from typing import Annotated, Any, Self

from vlatune.actions import ActionKeys
from vlatune.config import StrictModel, int_range, read_toml, resolve_code_ref
from vlatune.errors import InputError, match_choice
from vlatune.flow.solvers import MAX_N
from vlatune.models.checkpoints.folder import is_hub_id
from vlatune.plugins import absolute_code_ref, is_code_ref

Size = Annotated[int, int_range(1, 100_000)]
Indices = tuple[Annotated[int, int_range(0, 100_000)], ...]

SPEC_KEYS = {"env", "protocol", "s", "N", *ActionKeys.model_fields}
PLACE_KEYS = ("checkpoint", "base", "tokenizer")


class OpenpiConfig(StrictModel):
    """What openpi keeps in its Python config. A guess at any of the first five runs, wrongly."""

    horizon: Size
    state_dim: Size
    action_dim: Size
    state_in_prompt: bool
    delta_actions: Indices
    quantiles: bool | None = None  # openpi's default: for pi0.5 only
    assets: str | None = None  # needed where assets/ holds several sets of statistics
    max_tokens: Size | None = None


class ModelCard(ActionKeys):
    checkpoint: str
    revision: str | None = None
    description: str = ""
    env: str | None = None
    protocol: str | None = None
    checkpoint_by_env: dict[str, str] | None = None  # where each environment has its own fine-tune
    s: Size | None = None
    N: Annotated[int, int_range(1, MAX_N)] | None = None
    cameras: dict[str, str] | None = None  # the checkpoint's name for each, and the observation's
    tokenizer: str | None = None
    base: str | None = None
    embodiment: str | None = None
    pad_state_in_prompt: bool = False
    openpi: OpenpiConfig | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        card = cls.parse(read_toml(path), path)
        places = {key: getattr(card, key) for key in PLACE_KEYS}
        found: dict[str, Any] = {k: _from(path.parent, v) for k, v in places.items() if v}
        if card.env and is_code_ref(card.env.strip()):
            found["env"] = absolute_code_ref(resolve_code_ref(path, card.env.strip()))
        if by_env := card.checkpoint_by_env:
            found["checkpoint_by_env"] = {k: _from(path.parent, v) for k, v in by_env.items()}
        return card.model_copy(update=found)

    def checkpoint_for(self, env: str | None) -> str:
        if not self.checkpoint_by_env or env in (None, self.env):
            return self.checkpoint
        places = {self.env or "": self.checkpoint, **self.checkpoint_by_env}
        return places[match_choice("environment for this card:", str(env), filter(None, places))]

    def spec_fields(self) -> dict[str, Any]:
        """What the card states of the policy's spec."""
        return self.model_dump(include=SPEC_KEYS, exclude_none=True)

    def allow(self, kind: str, *keys: str) -> None:
        """Refuse a key that would have no effect on this `kind` of checkpoint."""
        general = {"checkpoint", "checkpoint_by_env", "revision", "description", *SPEC_KEYS}
        if idle := sorted(self.model_fields_set - general - set(keys)):
            raise InputError(f"The card's {idle[0]!r} does not apply to {kind}. Remove it.")


def _from(folder: Path, place: str) -> str:
    """A path from the card's folder, unless nothing lies there and it is shaped like a hub id."""
    place = place.strip()
    return place if is_hub_id(place, folder) else str(folder.absolute() / Path(place).expanduser())
