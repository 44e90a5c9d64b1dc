"""Recognize and load pi0 and pi0.5 checkpoints.

A card is the user's TOML file about a model. A preset is vlatune's copy of an openpi config.
"""

from typing import Any

import torch

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import SENTENCEPIECE_FILE, CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.family import read_config, stated_model_type
from vlatune.models.pi import from_lerobot, from_openpi, jax_weights
from vlatune.models.pi.network import PiNetwork
from vlatune.models.pi.openpi_card import complete_card
from vlatune.models.pi.processor import PiProcessor, PiProcessorConfig
from vlatune.models.pi.tokenizer import SentencePieceTokenizer
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.family import VlaFamily
from vlatune.models.vla.parts import LayerLoader
from vlatune.models.vla.processor_config import ProcessorConfig

LEROBOT_TYPES = ("pi0", "pi05")


class PiFamily(VlaFamily):
    """pi0 and pi0.5, as lerobot saves them, or openpi with JAX or PyTorch."""

    name = "pi0, pi0.5"
    exportable_name = name
    processor_class = PiProcessor

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether lerobot names a pi type, or the folder has no type and openpi's files."""
        config = read_config(folder)
        if stated_model_type(config):
            return config.get("type") in LEROBOT_TYPES
        if jax_weights.is_jax(folder) or _training_steps(folder):
            return True
        if folder.has("policy_preprocessor.json") and not folder.has("config.json"):
            return False  # a lerobot checkpoint that has lost its config
        return (
            "action_horizon" in config
            or folder.has("model.safetensors")
            or any(folder.path.glob("assets/**/norm_stats.json"))
        )

    def read_config(self, folder: CheckpointFolder, card: ModelCard) -> PiProcessorConfig:
        """Read lerobot's or openpi's layout."""
        config = read_config(folder)
        if config.get("type") in LEROBOT_TYPES:
            return from_lerobot.read(folder, config, card)
        if steps := _training_steps(folder):
            raise InputError(
                "This folder holds the steps of an openpi training run. Name one, such as "
                f"{folder.path / str(max(steps))}."
            )
        return from_openpi.read(folder, card, lambda: self.open_weights(folder))

    def build_network(self, loader: LayerLoader, config: PiProcessorConfig) -> PiNetwork:
        """Build pi0 or pi0.5, whichever the tensors are."""
        return PiNetwork(loader, config.horizon, config.time_periods)

    def load_tokenizer(self, config: ProcessorConfig) -> Any:
        """Load openpi's SentencePiece file if the folder has it, or else a Hugging Face one."""
        if config.tokenizer_folder.has(SENTENCEPIECE_FILE):
            return SentencePieceTokenizer(config.tokenizer_folder)
        return super().load_tokenizer(config)

    def load(
        self,
        folder: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> VlaBackend:
        """Load a whole checkpoint. One from openpi also gets what its preset says of the robot."""
        if read_config(folder).get("type") in LEROBOT_TYPES:
            return super().load(folder, card, device, dtype)

        def open_weights() -> Weights:
            if jax_weights.is_jax(folder):
                lora_scales = card.openpi.lora_scales if card.openpi else None
                return jax_weights.JaxWeights(folder, lora_scales)
            return self.open_weights(folder)

        policy = self._load([folder], folder, open_weights, card, device, dtype)
        complete_card(folder, card).apply_to(policy)
        return policy


def _training_steps(folder: CheckpointFolder) -> list[int]:
    """Return the steps that are saved in the folder, if it is that of a JAX training run."""
    step_folders = [path.parent.name for path in folder.path.glob(f"*/{jax_weights.PARAMS}")]
    return [int(name) for name in step_folders if name.isdecimal()]
