"""Recognize and load GR00T checkpoints."""

import json
import re
from collections.abc import Mapping
from typing import Any

import torch

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import open_tensors
from vlatune.models.family import read_config
from vlatune.models.groot import checkpoint
from vlatune.models.groot.network import GrootNetwork
from vlatune.models.groot.processor import (
    PATCH_TABLE_FILE,
    GrootProcessor,
    GrootProcessorConfig,
    read_image_settings,
)
from vlatune.models.groot.sizes import GrootSizes
from vlatune.models.vla.family import VlaFamily
from vlatune.models.vla.parts import LayerLoader
from vlatune.models.vla.processor_config import ProcessorConfig

LEROBOT_TYPE = "groot"
NATIVE_NAME = "gr00tn1d7"
OLDER_NAME = re.compile(r"gr00t[-_]?n1[._d]?(?P<minor>[56])", re.IGNORECASE)


class GrootFamily(VlaFamily):
    """GR00T N1.7, as NVIDIA or lerobot saves it. N1.5 and N1.6 are recognized and refused."""

    name = checkpoint.FAMILY
    exportable_name = name
    processor_class = GrootProcessor

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether config.json names any version of GR00T."""
        config = read_config(folder)
        names = architecture_names(config)
        is_native = NATIVE_NAME in names.lower() or OLDER_NAME.search(names) is not None
        return is_native or config.get("type") == LEROBOT_TYPE

    def read_config(self, folder: CheckpointFolder, card: ModelCard) -> GrootProcessorConfig:
        """Read lerobot's or NVIDIA's layout."""
        config = read_config(folder)
        _refuse_older_versions(folder, config)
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
        patch_table = open_tensors(folder.file(PATCH_TABLE_FILE)).get_tensor("table")
        return GrootProcessor(config, tokenizer, sizes, patch_table.to(device))


def architecture_names(config: Mapping[str, Any]) -> str:
    """Return the names by which a transformers config calls its model, as one text to search."""
    return f"{config.get('model_type')} {config.get('architectures')}"


def _refuse_older_versions(folder: CheckpointFolder, config: Mapping[str, Any]) -> None:
    """Raise InputError for GR00T N1.5 and N1.6."""
    names = architecture_names(config)
    if config.get("type") == LEROBOT_TYPE:
        # lerobot states no version. Only N1.5 has the Eagle step, and NVIDIA's hub ids name theirs.
        steps = json.dumps(folder.json("policy_preprocessor.json"))
        names = "gr00t-n1.5" if "groot_eagle" in steps else ""
        base_model = str(config.get("base_model_path"))
        if base_model.startswith("nvidia/"):
            names += base_model
    older = OLDER_NAME.search(names)
    if older:
        raise InputError(
            f"This is a GR00T N1.{older['minor']} checkpoint, and vlatune runs N1.7, which has "
            "another backbone. Fine-tune nvidia/GR00T-N1.7-3B on the same data."
        )
