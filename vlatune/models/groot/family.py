"""Recognize and load GR00T N1.7 checkpoints.

A card is the user's TOML file of what a checkpoint's own files do not say. An embodiment is GR00T's
word for one kind of robot. The patch table is the vision tower's learned position embedding.
"""

from collections.abc import Mapping
from typing import Any

import torch

from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import read_config
from vlatune.models.groot import checkpoint
from vlatune.models.groot.chat import load_patch_table
from vlatune.models.groot.network import GrootNetwork
from vlatune.models.groot.processor import (
    GrootProcessor,
    GrootProcessorConfig,
    read_image_settings,
)
from vlatune.models.groot.sizes import GrootSizes
from vlatune.models.vla.family import VlaFamily
from vlatune.models.vla.parts import LayerLoader
from vlatune.models.vla.processor_config import ProcessorConfig

LEROBOT_TYPE = "groot"  # the "type" in lerobot's config.json
NATIVE_NAME = "gr00tn1d7"  # in the model's type or class in NVIDIA's config.json, in any case


class GrootFamily(VlaFamily):
    """GR00T N1.7, as NVIDIA or lerobot saves it. N1.5 and N1.6 are in models/groot_eagle/."""

    name = checkpoint.FAMILY
    exportable_name = name
    processor_class = GrootProcessor

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether config.json names N1.7, or is that of any GR00T from lerobot."""
        config = read_config(folder)
        is_native = NATIVE_NAME in architecture_names(config).lower()
        return is_native or config.get("type") == LEROBOT_TYPE

    def read_config(self, folder: CheckpointFolder, card: ModelCard) -> GrootProcessorConfig:
        """Read lerobot's or NVIDIA's layout."""
        config = read_config(folder)
        if config.get("type") == LEROBOT_TYPE:
            return checkpoint.read_lerobot(folder, config, card)
        return checkpoint.read_native(folder, config, card)

    def load_tokenizer(self, config: ProcessorConfig) -> Any:
        """Load the tokenizer, after checking that the image settings lie beside it."""
        read_image_settings(config.tokenizer_folder)
        return super().load_tokenizer(config)

    def build_network(self, loader: LayerLoader, config: GrootProcessorConfig) -> GrootNetwork:
        """Build the network for the config's embodiment."""
        assert config.shape is not None  # only an export has none
        return GrootNetwork(loader, config.shape)

    def build_processor(
        self, config: GrootProcessorConfig, tokenizer: Any, network: GrootNetwork
    ) -> GrootProcessor:
        """Build the processor with the network's own patch table."""
        return GrootProcessor(config, tokenizer, network.sizes, network.patch_table)

    def build_exported_processor(
        self,
        config: GrootProcessorConfig,
        tokenizer: Any,
        sizes: GrootSizes,
        device: torch.device,
        folder: CheckpointFolder,
    ) -> GrootProcessor:
        """Build the processor with the patch table that the export saved."""
        return GrootProcessor(config, tokenizer, sizes, load_patch_table(folder, device))


def architecture_names(config: Mapping[str, Any]) -> str:
    """Return the names by which a transformers config calls its model, as one text to search."""
    return f"{config.get('model_type')} {config.get('architectures')}"
