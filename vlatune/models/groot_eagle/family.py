"""Recognize and load GR00T N1.5 and N1.6 checkpoints.

A card is the user's TOML file of what a checkpoint's own files do not say. An embodiment is GR00T's
word for one kind of robot. The patch table is the vision tower's learned position embedding.
"""

import re
from typing import Any, ClassVar

import torch

from vlatune.errors import InputError, describe_error
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import UnsupportedVariantError, read_config
from vlatune.models.groot.chat import load_patch_table
from vlatune.models.groot.family import LEROBOT_TYPE, architecture_names
from vlatune.models.groot_eagle import from_lerobot, n15, n16
from vlatune.models.groot_eagle.network import EagleSizes, N15Network, N16Network
from vlatune.models.groot_eagle.processor import (
    SPECIAL_TOKENS,
    EagleProcessorConfig,
    N15Processor,
    N16Processor,
)
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.family import VlaFamily
from vlatune.models.vla.parts import LayerLoader
from vlatune.models.vla.processor_config import ProcessorConfig


class EagleFamily(VlaFamily):
    """What the two versions share: their tokenizer, and how NVIDIA saves a LoRA adapter."""

    NAME_PATTERN: ClassVar[str]  # matches the model's type or class in NVIDIA's config.json

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether config.json names this version."""
        names = architecture_names(read_config(folder))
        return re.search(self.NAME_PATTERN, names, re.IGNORECASE) is not None

    def load_tokenizer(self, config: ProcessorConfig) -> Any:
        """Load Eagle's tokenizer, by its class.

        `AutoTokenizer` would also read the folder's config.json, which refers to NVIDIA's own code.
        """
        from transformers import Qwen2Tokenizer

        folder = config.tokenizer_folder
        advice = "Name Eagle's tokenizer with `tokenizer` in a card."
        has_merges = folder.has("vocab.json") and folder.has("merges.txt")
        if not has_merges and not folder.has("tokenizer.json"):
            raise InputError(f"{folder.name} holds no tokenizer. {advice}")
        try:
            # Without this argument, transformers warns of a fault in Mistral's tokenizers.
            tokenizer = Qwen2Tokenizer.from_pretrained(folder.path, fix_mistral_regex=False)
        except Exception as error:  # transformers raises many kinds
            raise InputError(
                f"Cannot load the tokenizer in {folder.name}: {describe_error(error)}"
            ) from error
        for token in SPECIAL_TOKENS:
            if tokenizer.tokenize(token) != [token]:
                raise InputError(f"The tokenizer in {folder.name} has no token {token}. {advice}")
        return tokenizer

    def load_lora(
        self,
        adapter: CheckpointFolder,
        base: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> VlaBackend:
        """Merge an adapter, unless its own statistics would be passed over for the base's."""
        has_statistics = any(map(adapter.has, ("experiment_cfg", "processor", "statistics.json")))
        if has_statistics and not adapter.has("config.json"):
            raise InputError(
                "The adapter has statistics of its own, but no config.json to go with them. Copy "
                f"the config.json of {base.name} into its folder. If the adapter was trained with "
                "another action_horizon, set that in the copy."
            )
        return super().load_lora(adapter, base, card, device, dtype)


class GrootN15Family(EagleFamily):
    """GR00T N1.5, as NVIDIA or lerobot saves it."""

    name = n15.FAMILY
    exportable_name = name
    processor_class = N15Processor
    NAME_PATTERN = r"gr00t[-_]?n1[._d]?5"

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether the folder holds N1.5 in either layout."""
        if read_config(folder).get("type") == LEROBOT_TYPE:
            return from_lerobot.has_eagle_step(folder)
        return super().recognizes(folder)

    def read_config(self, folder: CheckpointFolder, card: ModelCard) -> EagleProcessorConfig:
        """Read lerobot's or NVIDIA's layout."""
        if read_config(folder).get("type") != LEROBOT_TYPE:
            return n15.read_n15(folder, card)
        try:
            return from_lerobot.read_lerobot(folder, card)
        except UnsupportedVariantError as error:
            # Today's lerobot has no N1.5, so the registry must not hand the checkpoint to it.
            raise InputError(
                f"{error} Serve this GR00T N1.5 checkpoint with the lerobot that trained it, or "
                "wrap it in a class of your own (file.py:Name)."
            ) from error

    def build_network(self, loader: LayerLoader, config: EagleProcessorConfig) -> N15Network:
        """Build the network for the config's embodiment."""
        assert config.shape is not None  # only an export has none
        return N15Network(loader, config.shape)


class GrootN16Family(EagleFamily):
    """GR00T N1.6, as NVIDIA saves it."""

    name = n16.FAMILY
    exportable_name = name
    processor_class = N16Processor
    NAME_PATTERN = r"gr00t[-_]?n1[._d]?6"

    def read_config(self, folder: CheckpointFolder, card: ModelCard) -> EagleProcessorConfig:
        """Read NVIDIA's layout."""
        return n16.read_n16(folder, card)

    def build_network(self, loader: LayerLoader, config: EagleProcessorConfig) -> N16Network:
        """Build the network for the config's embodiment."""
        assert config.shape is not None  # only an export has none
        return N16Network(loader, config.shape)

    def build_processor(
        self, config: EagleProcessorConfig, tokenizer: Any, network: N16Network
    ) -> N16Processor:
        """Build the processor with the network's own patch table."""
        return N16Processor(config, tokenizer, network.sizes, network.vision.patch_table)

    def build_exported_processor(
        self,
        config: EagleProcessorConfig,
        tokenizer: Any,
        sizes: EagleSizes,
        device: torch.device,
        folder: CheckpointFolder,
    ) -> N16Processor:
        """Build the processor with the patch table that the export saved."""
        return N16Processor(config, tokenizer, sizes, load_patch_table(folder, device))
