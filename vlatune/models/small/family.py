"""Recognize, load and export the checkpoints that `vlatune train` writes.

A card is a TOML file that describes a checkpoint.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vlatune.backends.base import Backend
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import ModelFamily
from vlatune.models.small import exported
from vlatune.models.small.backend import MANIFEST, TrainedPolicy

BASIC_EXPORT_KEYS = {"format", "source", "spec"}


class SmallFamily(ModelFamily):
    """The small policies, with any action head."""

    name = "policies from vlatune train"
    exportable_name = "flow policies from vlatune train"

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether the folder has a policy.json."""
        return folder.has(MANIFEST)

    def load(
        self,
        folder: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> TrainedPolicy:
        """Load the policy, by default on the CPU."""
        card.require_only_keys("a policy from vlatune train")
        return TrainedPolicy(folder, device, dtype)

    def can_export(self, policy: Backend) -> bool:
        """Return whether `policy` is a small policy whose head is a plain flow."""
        if not isinstance(policy, TrainedPolicy):
            return False
        return hasattr(policy.network, "velocity") and not policy.spec.fixed

    def write_export(self, policy: TrainedPolicy, folder: Path) -> dict[str, Any]:
        """Write the graphs. The settings go into a policy.json, so export.json gets no entries."""
        exported.write_export(policy, folder)
        return {}

    def recognizes_export(self, manifest: Mapping[str, Any]) -> bool:
        """Return whether export.json has only the entries that every export has."""
        return set(manifest) <= BASIC_EXPORT_KEYS

    def load_export(
        self, folder: CheckpointFolder, manifest: Mapping[str, Any], device: torch.device | None
    ) -> exported.ExportedPolicy:
        """Load the export, by default on the CPU."""
        return exported.ExportedPolicy(folder, device)
