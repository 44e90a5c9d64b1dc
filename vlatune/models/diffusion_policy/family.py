"""Recognize and load lerobot's Diffusion Policy checkpoints."""

import torch

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.diffusion_policy.backend import LerobotDiffusion
from vlatune.models.family import ModelFamily, default_device, read_config


class DiffusionPolicyFamily(ModelFamily):
    """Diffusion Policy, as lerobot saves it."""

    name = "Diffusion Policy"

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether config.json has lerobot's type for it."""
        return read_config(folder).get("type") == "diffusion"

    def load(
        self,
        folder: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> LerobotDiffusion:
        """Load the policy in fp32."""
        if not folder.has("policy_preprocessor.json"):
            raise InputError(
                "The checkpoint keeps its statistics in its weights, as lerobot once did. Convert "
                "it with `python -m lerobot.processor.migrate_policy_normalization`."
            )
        if dtype not in (None, torch.float32):
            raise InputError("A Diffusion Policy runs in fp32. Leave out --dtype.")
        return LerobotDiffusion(folder, read_config(folder), card, device or default_device())
