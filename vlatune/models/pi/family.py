"""Recognize and load pi0 and pi0.5 checkpoints."""

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import read_config, stated_model_type
from vlatune.models.pi import from_lerobot, from_openpi
from vlatune.models.pi.network import PiNetwork
from vlatune.models.pi.processor import PiProcessor, PiProcessorConfig
from vlatune.models.vla.family import VlaFamily
from vlatune.models.vla.parts import LayerLoader

LEROBOT_TYPES = ("pi0", "pi05")


class PiFamily(VlaFamily):
    """pi0 and pi0.5, as lerobot or openpi's PyTorch code saves them."""

    name = "pi0, pi0.5"
    exportable_name = name
    processor_class = PiProcessor

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether lerobot names a pi type, or the folder has no type and openpi's files."""
        config = read_config(folder)
        if stated_model_type(config):
            return config.get("type") in LEROBOT_TYPES
        if _is_jax(folder):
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
        if _is_jax(folder):
            raise InputError(
                "This is an openpi JAX checkpoint. Convert it with openpi's "
                "examples/convert_jax_model_to_pytorch.py, then write a card: see docs/models.md."
            )
        return from_openpi.read(folder, card, lambda: self.open_weights(folder))

    def build_network(self, loader: LayerLoader, config: PiProcessorConfig) -> PiNetwork:
        """Build pi0 or pi0.5, whichever the tensors are."""
        return PiNetwork(loader, config.horizon, config.time_periods)


def _is_jax(folder: CheckpointFolder) -> bool:
    """Return whether the only weights are in Orbax's format, which openpi's JAX code writes."""
    has_orbax_files = (
        (folder.path / "params").is_dir() or folder.has("_METADATA") or folder.has("manifest.ocdbt")
    )
    return has_orbax_files and not folder.has("model.safetensors")
