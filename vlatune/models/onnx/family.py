"""The folders that `vlatune export` writes. docs/speed.md describes their format.

A card is the user's TOML file about a model.
"""

import torch

from vlatune.backends.base import Backend
from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import ModelFamily
from vlatune.models.onnx.graph import require_runtime

FORMAT = 1
MANIFEST = "export.json"


class OnnxExportFamily(ModelFamily):
    """Recognizes any export, and hands it to the family that wrote it."""

    name = "exports from vlatune export"

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether the folder has an export.json."""
        return folder.has(MANIFEST)

    def load(
        self,
        folder: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> Backend:
        """Load the export, with the spec that its source had when it was exported."""
        from vlatune.models import registry  # which imports this module

        card.require_only_keys("an export")
        manifest = folder.versioned_json(MANIFEST, FORMAT)
        if dtype not in (None, torch.float32):
            raise InputError("An export runs in fp32. Leave out --dtype.")
        require_runtime()
        writers = [family for family in registry.FAMILIES if family.recognizes_export(manifest)]
        if not writers:
            raise InputError(
                f"{folder.name} is a damaged export, or is of a model that this vlatune does not "
                "know. Export again, or upgrade vlatune."
            )
        policy = writers[0].load_export(folder, manifest, device)
        saved = ModelCard.parse({"checkpoint": "."} | manifest["spec"], folder.path / MANIFEST)
        saved.apply_to(policy)
        policy.origins = dict.fromkeys(("H", "s", "N"), MANIFEST)
        policy.is_export = True
        return policy
