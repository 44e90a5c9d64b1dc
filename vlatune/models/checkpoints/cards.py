"""Model cards: TOML files that name a checkpoint and state what its own files leave out.

docs/models.md lists the keys.
"""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from vlatune.actions import ActionKeys
from vlatune.backends.base import Backend
from vlatune.config import StrictModel, int_range, read_toml, resolve_code_ref
from vlatune.errors import InputError, match_choice
from vlatune.flow.solvers import MAX_N
from vlatune.models.checkpoints.bucket import is_bucket_address
from vlatune.models.checkpoints.folder import is_hub_id
from vlatune.models.checkpoints.groot_data_config import DataConfigOrName
from vlatune.plugins import absolute_code_ref, is_code_ref

Size = Annotated[int, int_range(1, 100_000)]
Indices = tuple[Annotated[int, int_range(0, 100_000)], ...]
ReleaseNumber = Annotated[str, Field(pattern=r"^\d+\.\d+(\.\d+)?$")]

# The keys that are copied into the policy's spec.
SPEC_KEYS = {"env", "protocol", "s", "N", *ActionKeys.model_fields}
# The keys that apply to every kind of checkpoint.
COMMON_KEYS = {
    "checkpoint",
    "checkpoint_by_env",
    "revision",
    "description",
    "prompt",
    "reset_pose",
    *SPEC_KEYS,
}
# The keys whose value is a folder, a Hugging Face hub id or a gs:// address.
LOCATION_KEYS = ("checkpoint", "base", "tokenizer")


class OpenpiConfig(StrictModel):
    """The values that openpi keeps in its Python training config, and not in the checkpoint.

    `config` supplies them all from a preset, and any other key overrides that. Without a preset,
    the next five are required. docs/openpi.md says where to find each value.
    """

    config: str | None = None  # the name of one of openpi's training configs
    horizon: Size | None = None  # actions per chunk
    state_dim: Size | None = None
    action_dim: Size | None = None
    state_in_prompt: bool | None = None
    delta_actions: Indices | None = None  # the action dimensions that are offsets from the state
    adapt_to_pi: bool | None = None  # convert between ALOHA's units and those of pi's base models
    old_aloha_gripper: bool | None = None  # do so as openpi did before July 2025
    lora_scales: tuple[float, float] | None = None  # alpha / rank: language model, action expert
    quantiles: bool | None = None  # normalize by quantiles; by default only for pi0.5, as in openpi
    assets: str | None = None  # which statistics to use, if assets/ holds several sets
    max_tokens: Size | None = None  # the prompt's limit


class OpenAndClosed(StrictModel):
    """The action that opens a gripper, and the one that closes it."""

    open: float = Field(allow_inf_nan=False)
    closed: float = Field(allow_inf_nan=False)

    @model_validator(mode="after")
    def _require_two_values(self) -> Self:
        if self.open == self.closed:
            raise ValueError("`open` and `closed` must differ.")
        return self


class GripperConversion(StrictModel):
    """The gripper's values in a VLA's training data, and those that the robot takes."""

    model: OpenAndClosed
    robot: OpenAndClosed


class ModelCard(ActionKeys):
    """The validated contents of a model card."""

    checkpoint: str
    revision: str | None = None
    description: str = ""
    env: str | None = None
    protocol: str | None = None
    checkpoint_by_env: dict[str, str] | None = None  # if each environment has its own fine-tune
    s: Size | None = None  # the default number of actions to execute per chunk
    N: Annotated[int, int_range(1, MAX_N)] | None = None  # the default number of solver steps
    prompt: str | None = None  # the instruction that a server uses for a request that has none
    reset_pose: tuple[float, ...] | None = None  # a server tells this to openpi's ALOHA client
    cameras: dict[str, str] | None = None  # the checkpoint's camera name → the observation's
    tokenizer: str | None = None
    base: str | None = None  # the model that a LoRA adapter or a GR00T fine-tune builds on
    embodiment: str | None = None  # GR00T's name for the robot
    data_config: DataConfigOrName | None = None  # GR00T N1.5's, by NVIDIA's name or as a table
    letterbox: bool | None = None  # whether GR00T's training padded each frame to a square
    convert_gripper: GripperConversion | None = None
    shifted_patch_positions: bool | None = None  # for a SmolVLA trained on transformers 4.55.1–4.57
    lerobot_version: ReleaseNumber | None = None  # the lerobot that trained it, such as "0.4.4"
    pad_state_in_prompt: bool = False
    openpi: OpenpiConfig | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a card, resolving the relative paths in it against the card's own folder."""
        card = cls.parse(read_toml(path), path)
        resolved: dict[str, Any] = {}
        for key in LOCATION_KEYS:
            if location := getattr(card, key):
                resolved[key] = _resolve_location(path.parent, location)
        if card.env and is_code_ref(card.env.strip()):
            resolved["env"] = absolute_code_ref(resolve_code_ref(path, card.env.strip()))
        if card.checkpoint_by_env:
            resolved["checkpoint_by_env"] = {
                env: _resolve_location(path.parent, location)
                for env, location in card.checkpoint_by_env.items()
            }
        return card.model_copy(update=resolved)

    def checkpoint_for(self, env: str | None) -> str:
        """Return the folder or hub id of the checkpoint to use in the environment `env`."""
        if not self.checkpoint_by_env or env in (None, self.env):
            return self.checkpoint
        checkpoints = {self.env or "": self.checkpoint, **self.checkpoint_by_env}
        known_envs = [name for name in checkpoints if name]
        return checkpoints[match_choice("environment for this card:", str(env), known_envs)]

    def spec_fields(self) -> dict[str, Any]:
        """Return the fields of the policy's spec that this card sets."""
        return self.model_dump(include=SPEC_KEYS, exclude_none=True)

    def apply_to(self, policy: Backend) -> None:
        """Give a loaded policy the spec's fields and the serving defaults that this card sets."""
        policy.spec = dataclasses.replace(policy.spec, **self.spec_fields())
        if self.prompt is not None:
            policy.default_prompt = self.prompt
        if self.reset_pose is not None:
            policy.reset_pose = self.reset_pose

    def require_only_keys(self, kind: str, *keys: str) -> None:
        """Refuse the card if it sets a key that is neither in `keys` nor common to all checkpoints.

        Such a key would have no effect. `kind`, such as "an export", is for the error message.
        """
        unused_keys = sorted(self.model_fields_set - COMMON_KEYS - set(keys))
        if unused_keys:
            raise InputError(f"The card's {unused_keys[0]!r} does not apply to {kind}. Remove it.")


def _resolve_location(card_folder: Path, location: str) -> str:
    """Return a hub id or an address unchanged, and make a path absolute from the card's folder."""
    location = location.strip()
    if is_hub_id(location, card_folder) or is_bucket_address(location):
        return location
    return str(card_folder.absolute() / Path(location).expanduser())
