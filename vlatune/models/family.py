"""`ModelFamily`: what vlatune needs in order to recognize, load and export a kind of checkpoint."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vlatune.backends.base import Backend
from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder


class UnsupportedVariantError(InputError):
    """A family declines a sound checkpoint, because its own network lacks a feature of it.

    If lerobot saved the checkpoint, the registry then runs it on lerobot's own classes. So state
    only the cause, as one sentence, and raise this before any weights are read. A damaged
    checkpoint, or one that lerobot would also get wrong, calls for a plain InputError.
    """


class ModelFamily(ABC):
    """A kind of checkpoint. A family needs `name`, `recognizes` and `load`; the rest is optional.

    A card is the user's TOML file about a model, which states what the checkpoint's files do not.
    Wherever `device` or `dtype` is None, the user named none and the family chooses.
    """

    name: str  # as messages list it, such as "pi0, pi0.5"
    exportable_name: str | None = None  # as `vlatune export` lists it; None if it has no export

    @abstractmethod
    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether the folder holds this family, even in a version that `load` refuses.

        Look only at small files, since the weights may not have been downloaded yet.
        """

    @abstractmethod
    def load(
        self,
        folder: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> Backend:
        """Return the policy. Call `card.require_only_keys` to refuse a card's unused keys."""

    def load_lora(
        self,
        adapter: CheckpointFolder,
        base: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> Backend:
        """Return the base model with a LoRA adapter merged into it."""
        raise InputError(
            f"vlatune cannot merge a LoRA adapter into {self.name}. Merge it with PEFT first."
        )

    # ONNX export. A family that supports it defines all four methods.

    def can_export(self, policy: Backend) -> bool:
        """Return whether `policy` is of this family and can be written as ONNX graphs."""
        return False

    def write_export(self, policy: Any, folder: Path) -> dict[str, Any]:
        """Write the policy's graphs and other files. Return the entries to add to export.json."""
        raise NotImplementedError

    def recognizes_export(self, manifest: Mapping[str, Any]) -> bool:
        """Return whether this family wrote the export whose export.json is `manifest`."""
        return False

    def load_export(
        self, folder: CheckpointFolder, manifest: Mapping[str, Any], device: torch.device | None
    ) -> Backend:
        """Return the exported policy, run by ONNX Runtime."""
        raise NotImplementedError


def read_config(folder: CheckpointFolder) -> Mapping[str, Any]:
    """Return the folder's config.json, or an empty mapping if it has none."""
    return folder.json("config.json") if folder.has("config.json") else {}


def stated_model_type(config: Mapping[str, Any]) -> str | None:
    """Return the type that a config.json from lerobot or transformers states."""
    return config.get("type") or config.get("model_type")


def default_device() -> torch.device:
    """Return the GPU if there is one, and otherwise the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")
