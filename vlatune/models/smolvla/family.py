"""Recognize and load SmolVLA checkpoints.

A card is the user's TOML file of what a checkpoint's own files do not say.
"""

from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import read_config
from vlatune.models.smolvla import checkpoint
from vlatune.models.smolvla.network import SmolVlaNetwork
from vlatune.models.smolvla.processor import SmolVlaProcessor, SmolVlaProcessorConfig
from vlatune.models.vla.family import VlaFamily
from vlatune.models.vla.parts import LayerLoader


class SmolVlaFamily(VlaFamily):
    """SmolVLA, as lerobot 0.4 and later save it."""

    name = checkpoint.FAMILY
    exportable_name = name
    processor_class = SmolVlaProcessor

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether config.json has lerobot's type for SmolVLA."""
        return read_config(folder).get("type") == "smolvla"

    def read_config(self, folder: CheckpointFolder, card: ModelCard) -> SmolVlaProcessorConfig:
        """Read lerobot's files, and the config of the vision-language model that they name."""
        return checkpoint.read(folder, read_config(folder), card)

    def build_network(self, loader: LayerLoader, config: SmolVlaProcessorConfig) -> SmolVlaNetwork:
        """Build the network that the config describes."""
        return SmolVlaNetwork(loader, config.architecture)
